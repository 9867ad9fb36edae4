"""Compiles for a GPU model without a physical GPU. The programs can be inspected, not run."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from attnseg.errors import require
from attnseg.runtime.devices import Target, use_target
from attnseg.runtime.gpu_specs import GpuSpec, has_cuda_plugin

# XLA's GpuTargetConfigProto, in text format.
_TARGET_CONFIG = """
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  core_count: {spec.multiprocessor_count}
  fpus_per_core: {spec.fpus_per_multiprocessor}
  threads_per_core_limit: {spec.threads_per_multiprocessor}
  shared_memory_per_core: {spec.shared_memory_per_multiprocessor}
  shared_memory_per_block_optin: {spec.shared_memory_per_block}
  clock_rate_ghz: {spec.clock_ghz}
  memory_bandwidth: {spec.memory_bandwidth}
  l2_cache_size: {spec.l2_cache_bytes}
  device_memory_size: {spec.memory_bytes}
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 30 }}
runtime_version {{ major: 13 minor: 0 patch: 0 }}
device_description_str: "{spec.name}"
"""
_CUDNN_VERSION = 93000


@contextmanager
def use_compile_only_gpu(spec: GpuSpec, device_count: int = 1) -> Iterator[Mesh]:
    """Trace and compile for a GPU model inside the `with` block.

    Args:
        spec: the GPU's hardware parameters.
        device_count: the number of GPUs.

    Yields:
        A mesh of compile-only devices, whose only axis is `batch`.
    """
    require(
        has_cuda_plugin(),
        "Compiling for a GPU needs JAX's CUDA plugin, which is not installed. The plugin needs no "
        "physical GPU. In attnseg's source directory, run: "
        'pip install ".[cuda]"',
    )
    jax.devices()  # Loads the plugin.
    major, minor = str(spec.compute_capability).split(".")
    config = _TARGET_CONFIG.format(spec=spec, major=major, minor=minor)
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{device_count}"
    )
    target = Target("cuda", spec.compute_capability, is_compile_only=True)
    with use_target(target), _patch_cudnn_queries(spec.compute_capability):
        yield Mesh(np.array(topology.devices), ("batch",))


def _patch_cudnn_queries(compute_capability: float) -> Any:
    """Mock the version and capability checks of JAX's cuDNN attention, which need a device."""
    module = import_module("jax._src.cudnn.fused_attention_stablehlo")
    get_call_name = module.get_custom_call_name
    # From jax 0.12, XLA opens a device for each cuDNN attention call. Under another name, the call
    # is an opaque kernel with the same operands and results.
    prefix = "mock" if jax.__version_info__ >= (0, 12) else ""
    return mock.patch.multiple(
        module,
        get_custom_call_name=lambda *args, **kwargs: prefix + get_call_name(*args, **kwargs),
        check_cudnn_version=lambda: _CUDNN_VERSION,
        check_compute_capability=lambda minimum: compute_capability >= float(minimum),
        is_cuda_compute_capability_equal=lambda value: compute_capability == float(value),
    )

"""The hardware parameters of the GPU models that `cross_compilation` can compile for."""

from importlib.util import find_spec
from typing import NamedTuple

_KIB = 2**10
_MIB = 2**20


class GpuSpec(NamedTuple):
    """The hardware parameters that XLA's cost model needs for a GPU model."""

    name: str
    compute_capability: float
    multiprocessor_count: int  # Streaming multiprocessors (SMs).
    fpus_per_multiprocessor: int  # FP32 CUDA cores.
    threads_per_multiprocessor: int
    shared_memory_per_multiprocessor: int  # In bytes.
    shared_memory_per_block: int  # In bytes: the maximum that a kernel can opt in to.
    clock_ghz: float
    memory_bandwidth: int  # In bytes per second.
    l2_cache_bytes: int
    memory_bytes: int


GPU_SPECS = {
    "h100": GpuSpec(
        name="NVIDIA H100 80GB HBM3",
        compute_capability=9.0,
        multiprocessor_count=132,
        fpus_per_multiprocessor=128,
        threads_per_multiprocessor=2048,
        shared_memory_per_multiprocessor=228 * _KIB,
        shared_memory_per_block=227 * _KIB,
        clock_ghz=1.98,
        memory_bandwidth=3_352_320_000_000,
        l2_cache_bytes=50 * _MIB,
        memory_bytes=80_995 * _MIB,
    ),
    "a100": GpuSpec(
        name="NVIDIA A100-SXM4-40GB",
        compute_capability=8.0,
        multiprocessor_count=108,
        fpus_per_multiprocessor=64,
        threads_per_multiprocessor=2048,
        shared_memory_per_multiprocessor=164 * _KIB,
        shared_memory_per_block=163 * _KIB,
        clock_ghz=1.41,
        memory_bandwidth=1_555_200_000_000,
        l2_cache_bytes=40 * _MIB,
        memory_bytes=40_339 * _MIB,
    ),
    "t4": GpuSpec(
        name="Tesla T4",
        compute_capability=7.5,
        multiprocessor_count=40,
        fpus_per_multiprocessor=64,
        threads_per_multiprocessor=1024,
        shared_memory_per_multiprocessor=64 * _KIB,
        shared_memory_per_block=64 * _KIB,
        clock_ghz=1.59,
        memory_bandwidth=320_064_000_000,
        l2_cache_bytes=4 * _MIB,
        memory_bytes=14_900 * _MIB,
    ),
}


def has_cuda_plugin() -> bool:
    """Look for JAX's CUDA plugin, without importing JAX.

    Returns:
        True if the plugin for CUDA 12 or 13 is installed.
    """
    return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))

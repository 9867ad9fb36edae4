"""The target that operations are traced for, its compiler options, and the data-parallel mesh."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import find_top_trace
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

# XLA options for each `Target.platform`.
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    # XLA:CPU allocates temporary buffers in every call, so smaller ones cause fewer page faults.
    "cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"},
    "cuda": {
        "xla_gpu_enable_triton_gemm": False,  # cuBLASLt fuses the bias and the residual.
        "xla_gpu_dot_merger_threshold_mb": 0,  # Splitting a merged QKV product needs copies.
    },
}


class Target(NamedTuple):
    """The hardware and overrides that, with the operands, select an operation's implementation.

    Attributes:
        platform: "cpu" or "cuda". Any other name gets no platform-specific implementations.
        compute_capability: the CUDA compute capability, or 0 on other platforms.
        is_compile_only: whether the device is absent, so that programs compile but cannot run.
        overrides: pairs of an operation's name and the name of its preferred implementation.
    """

    platform: str
    compute_capability: float = 0.0
    is_compile_only: bool = False
    overrides: tuple[tuple[str, str], ...] = ()

    @property
    def supports_bfloat16(self) -> bool:
        """Whether the target is an NVIDIA GPU with bfloat16 tensor cores (Ampere or later)."""
        return self.compute_capability >= 8


# Traces only standard JAX primitives, which support every platform and a symbolic batch size.
PORTABLE = Target("portable")

_explicit_target = jax.make_user_context(default_value=None)  # It is in the jit cache key.


class PlatformJit:
    """`jax.jit` with the current target's `COMPILER_OPTIONS`.

    JAX accepts compiler options only on the outermost `jit`, so they are omitted inside another
    transformation.
    """

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        """Wrap a function.

        Args:
            function: the function to compile.
            **jit_options: keyword arguments for `jax.jit`.
        """
        self._nested_jit = jax.jit(function, **jit_options)
        self._get_top_level_jit = cache(
            lambda target: jax.jit(
                function, **jit_options, compiler_options=_get_compiler_options(target)
            )
        )

    def __call__(self, *arguments: Any) -> Any:
        """Call the function, and compile it first if necessary.

        Args:
            *arguments: the function's arguments.

        Returns:
            The function's result.
        """
        return self._select_jit()(*arguments)

    def lower(self, *arguments: Any) -> jax.stages.Lowered:
        """Trace and lower the function. JAX caches this work for later calls.

        Args:
            *arguments: the function's arguments, as arrays or `jax.ShapeDtypeStruct`s.

        Returns:
            The lowered program.
        """
        return self._select_jit().lower(*arguments)

    def _select_jit(self) -> Any:
        return self._nested_jit if is_tracing() else self._get_top_level_jit(get_target())


def use_target(target: Target) -> AbstractContextManager[Any]:
    """Override the target for the current thread.

    Args:
        target: the target to trace operations for.

    Returns:
        A context manager in which the override applies.
    """
    return _explicit_target(target)


def get_target() -> Target:
    """Get the current target.

    Returns:
        The target set by `use_target`, or else that of JAX's default device.
    """
    if _explicit_target.value is not None:
        return _explicit_target.value
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    is_device = default is not None and not isinstance(default, str)
    return get_device_target(default if is_device else jax.local_devices(backend=default)[0])


def get_device_target(device: Any) -> Target:
    """Get the target that describes a device.

    Args:
        device: a `jax.Device`.

    Returns:
        Its platform and compute capability, without overrides.
    """
    if device.platform != "gpu":
        return Target(device.platform)
    if "cuda" not in device.client.platform_version.lower():  # ROCm's platform is "gpu" too.
        return Target("rocm")
    return Target("cuda", float(device.compute_capability))


def is_cpu_target() -> bool:
    """Test whether the current target is a CPU.

    Returns:
        True if its platform is "cpu".
    """
    return get_target().platform == "cpu"


def is_tracing() -> bool:
    """Test whether the caller runs inside a JAX transformation.

    Returns:
        True under `jit`, `grad`, `vmap` or any other transformation.
    """
    trace = find_top_trace(())
    with jax.core.eval_context():
        return trace is not find_top_trace(())


def call_for_platform(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function with implementations that are valid on the platform where it will run.

    A direct call targets the device that its arguments are committed to. Inside a caller's `jit` or
    `jax.export`, the platform is unknown until lowering, so the function is traced for the default
    device and as `PORTABLE`, and lowering keeps the applicable trace.

    Args:
        function: a function that calls `attnseg.ops`.
        *arguments: its arguments, as pytrees of arrays.

    Returns:
        `function(*arguments)`.
    """
    if _explicit_target.value is not None:
        return function(*arguments)
    target = get_target()
    if _is_staging() and target.platform in ("cpu", "cuda"):
        return jax.lax.platform_dependent(
            *arguments,
            default=partial(_call_with_target, PORTABLE, function),
            **{target.platform: partial(_call_with_target, target, function)},
        )
    for array in jax.tree.leaves(arguments):
        if not isinstance(array, jax.core.Tracer) and getattr(array, "committed", False):
            target = get_device_target(next(iter(array.sharding.addressable_devices)))
            break
    return _call_with_target(target, function, *arguments)


def call_with_auto_axes(function: Callable[..., Any], output_specs: Any, *arguments: Any) -> Any:
    """Call a function with automatic sharding, even if the caller's mesh has explicit axes.

    Args:
        function: a function without sharding annotations.
        output_specs: the `PartitionSpec`s of its results, used only with explicit axes.
        *arguments: its arguments, as pytrees of arrays.

    Returns:
        `function(*arguments)`.
    """
    first_leaves = (leaf for argument in arguments for leaf in jax.tree.leaves(argument)[:1])
    meshes = (
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in first_leaves),
    )
    mesh = next((candidate for candidate in meshes if candidate.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=output_specs)(*arguments)


def call_with_batch_sharding(
    function: Callable[..., Any],
    variables: Any,
    images: Array,
    *arguments: Any,
    has_state: bool = False,
) -> Any:
    """Call a model's function with automatic sharding, and shard its outputs like `images`.

    Args:
        function: takes `(variables, images, *arguments)`.
        variables: the model's variables.
        images: `[..., H, W, C]`. The outputs get the sharding of its leading axes.
        *arguments: any further arguments.
        has_state: whether `function` returns `(outputs, state)`. The state is replicated.

    Returns:
        The result of `function`.
    """
    batch_spec = PartitionSpec(*tuple(jax.typeof(images).sharding.spec)[: images.ndim - 3])
    output_specs = (batch_spec, PartitionSpec()) if has_state else batch_spec
    return call_with_auto_axes(function, output_specs, variables, images, *arguments)


def make_mesh(local: bool = False) -> Mesh:
    """Make the data-parallel mesh, whose only axis is `batch`.

    Args:
        local: whether to include only this process's devices.

    Returns:
        A mesh in process order, so that each process holds a contiguous slice of a batch.
    """
    devices = jax.local_devices() if local else jax.devices()
    return Mesh(np.array(sorted(devices, key=lambda device: device.process_index)), ("batch",))


def get_replicated_sharding(local: bool = False) -> NamedSharding:
    """Get the sharding that copies an array to every device.

    Args:
        local: whether to include only this process's devices.

    Returns:
        A sharding on the mesh of `make_mesh`.
    """
    return NamedSharding(make_mesh(local), PartitionSpec())


def get_batch_sharding(local: bool = False) -> NamedSharding:
    """Get the sharding that splits an array's first axis across the devices.

    Args:
        local: whether to include only this process's devices.

    Returns:
        A sharding on the mesh of `make_mesh`.
    """
    return NamedSharding(make_mesh(local), PartitionSpec("batch"))


def describe_devices() -> str:
    """Describe the devices of all processes.

    Returns:
        Text such as "8 x NVIDIA H100 in 2 processes".
    """
    suffix = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{suffix}"


def _call_with_target(target: Target, function: Callable[..., Any], *arguments: Any) -> Any:
    with use_target(target):
        return function(*arguments)


def _is_staging() -> bool:
    """Test whether operations are being staged to a jaxpr, unlike under eager `grad` or `vmap`."""
    return is_tracing() and isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def _get_compiler_options(target: Target) -> dict[str, Any]:
    options = dict(COMPILER_OPTIONS.get(target.platform, {}))
    if target.is_compile_only:  # XLA must accept the renamed cuDNN calls of `cross_compilation`.
        options["xla_gpu_mock_custom_calls"] = True
    return options

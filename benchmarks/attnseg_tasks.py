"""The attnseg side of each benchmark, which calls the same functions as users and commands do.

Each `prepare_*` function returns the call to time, as `runner.Participant` describes.
"""

import math
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

import attnseg
from attnseg.inference.functional import lower_apply
from attnseg.losses import LossOptions
from attnseg.models.factory import build_model
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.ops.dispatch import prefer_implementations
from attnseg.runtime.devices import (
    COMPILER_OPTIONS,
    Target,
    describe_devices,
    get_batch_sharding,
    get_replicated_sharding,
    is_cpu_target,
    use_target,
)
from attnseg.training.optimizer import make_poly_schedule, make_sgd
from attnseg.training.step import TrainState, TrainStep
from benchmarks import inputs
from benchmarks.runner import read_peak_resident_bytes
from benchmarks.workloads import LEARNING_RATE, TOTAL_STEPS, WEIGHT_DECAY, Workload

_process_contexts = ExitStack()  # These contexts stay open until the process exits.


def prepare_train_step(
    workload: Workload, directory: Path, precompile: bool = False
) -> Callable[..., Callable[[], list[float]]]:
    """Prepare SGD steps. The output, computed after timing, is the loss and momentum norm."""
    model, variables = load_model(workload, directory)
    schedule = make_poly_schedule(LEARNING_RATE, TOTAL_STEPS, 0.9)
    optimizer = make_sgd(schedule, 0.9, WEIGHT_DECAY, 1)
    state = TrainState(variables, optimizer.init(variables["params"]))
    state = jax.device_put(state, get_replicated_sharding())
    images, labels = inputs.make_batch(workload)
    sizes = np.int32([workload.size] * workload.image_count)
    batch = jax.device_put({"image": images, "label": labels, "size": sizes}, get_batch_sharding())
    train_step = TrainStep(model, optimizer, 0, LossOptions(dice=workload.dice_weight))
    if precompile:
        train_step.lower(labels.shape).compile()

    def run_steps(step_count: int = 1) -> Callable[[], list[float]]:
        nonlocal state
        for _ in range(step_count):
            state, losses = train_step(state, batch, 0)
        jax.block_until_ready((state, losses))
        momentum = jax.tree.leaves(state.optimizer["momentum"])
        return lambda: [losses["total"], math.hypot(*map(np.linalg.norm, momentum))]

    return run_steps


def prepare_inference(
    workload: Workload, directory: Path, precompile: bool = False
) -> Callable[[], jax.Array]:
    """Prepare `attnseg.apply` on one batch. The output is the logits."""
    model, variables = load_model(workload, directory)
    images = jax.device_put(inputs.make_batch(workload)[0])
    if precompile:
        lower_apply(model, variables, images).compile()
    return lambda: attnseg.apply(model, variables, images).block_until_ready()


def prepare_evaluation(workload: Workload, directory: Path) -> Callable[[], np.ndarray]:
    """Prepare the evaluation of the val split. The output is the confusion matrix."""
    # These imports are local, so that the other tasks need neither tensorflow-datasets nor grain.
    from attnseg.data.datasets import DATASETS
    from attnseg.data.split_cache import open_split
    from attnseg.evaluation.evaluator import evaluate_split

    model, variables = load_model(workload, directory)
    split = open_split(DATASETS["voc"], str(inputs.ensure_voc_dataset(workload, directory)), "val")
    options = attnseg.InferenceOptions(workload.scales, workload.uses_tta)
    return lambda: evaluate_split(model, variables, split, options, []).scores.confusion


def prepare_model_only_evaluation(workload: Workload, directory: Path) -> Callable[[], int]:
    """Prepare only an evaluation's forward passes, on unpadded batches already on the device."""
    from attnseg.inference.batching import choose_batch_size, choose_stream_count

    model, variables = load_model(workload, directory)
    shapes = [shape[1:] for shape in inputs.list_forward_pass_shapes(workload)]
    batches = []
    for shape, image_count in Counter(shapes).items():
        batch_size = choose_batch_size(shape, image_count, 0)
        batch = jnp.zeros((batch_size, *shape, 3), jnp.uint8)
        batches += [batch] * math.ceil(image_count / batch_size)
    pool = ThreadPoolExecutor(choose_stream_count(shapes, 0) if is_cpu_target() else 2)

    def run_batch(images: jax.Array) -> int:
        return len(attnseg.apply(model, variables, images).block_until_ready())

    return lambda: sum(pool.map(run_batch, batches))


def prepare_gemm(workload: Workload, directory: Path) -> Callable[[], int]:
    """Prepare a large matrix multiplication. The output is its floating-point operation count."""
    size = 2048 if is_cpu_target() else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), workload.dtype)
    square_matrix = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type="float32"))
    return lambda: 2 * size * square_matrix(matrix).block_until_ready().size


def prepare_with_overrides(
    workload: Workload,
    directory: Path,
    implementations: Mapping[str, str],
    compiler_options: Mapping[str, Any],
) -> Callable[..., object]:
    """Compile the workload for a GPU, with overrides that apply until the process exits.

    On a CPU, this selects the implementations of a GPU without cuDNN.
    """
    COMPILER_OPTIONS["cuda"].update(compiler_options)
    if is_cpu_target():
        _process_contexts.enter_context(use_target(Target("cuda")))
    _process_contexts.enter_context(prefer_implementations(implementations))
    prepare_task = {"train_step": prepare_train_step, "inference": prepare_inference}[workload.task]
    return prepare_task(workload, directory, precompile=True)


def load_model(workload: Workload, directory: Path) -> tuple[Segmenter, Variables]:
    """Build the workload's model, and load the variables that `weights.write_weights` wrote."""
    with np.load(inputs.get_flax_weights_path(workload, directory)) as archive:
        arrays = {name: jax.device_put(value) for name, value in archive.items()}
    model = build_model(**workload.model_arguments, dtype=workload.dtype)
    return model, unflatten_dict(arrays, sep="/")


def describe_machine() -> tuple[str, bool]:
    """Return a description of the hardware and library versions, and whether JAX has a GPU."""
    cpu_name = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch"))
    core_count = len(os.sched_getaffinity(0))
    description = f"{describe_devices()}; {core_count} cores of {cpu_name}; {versions}"
    return description, not is_cpu_target()


def profile_kernels(call: Callable[[], object]) -> list[dict[str, Any]]:
    """Trace one `call`, and return the count and seconds of each kind of kernel, slowest first."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            call()
        (path,) = Path(directory).rglob("*.xplane.pb")
        planes = list(jax.profiler.ProfileData.from_file(str(path)).planes)
    gpu_planes = [plane for plane in planes if "GPU" in plane.name]
    events = (x for plane in gpu_planes or planes for line in plane.lines for x in line.events)
    durations = defaultdict(list)
    for event in events:
        if gpu_planes or "hlo_op" in dict(event.stats):
            kernel_name = re.sub(r"[._\d]+$", "", event.name)  # Removes the instance number.
            durations[kernel_name].append(event.duration_ns / 1e9)
    kernels = [{"name": name, "count": len(x), "seconds": sum(x)} for name, x in durations.items()]
    return sorted(kernels, key=lambda kernel: -kernel["seconds"])


def convert_to_numpy(output: object) -> np.ndarray:
    """Copy a task's output to the host."""
    return np.asarray(output)


def get_peak_bytes() -> int:
    """Return the peak memory of the GPU allocator or, on a CPU, of the process."""
    memory_stats = jax.devices()[0].memory_stats()
    return memory_stats["peak_bytes_in_use"] if memory_stats else read_peak_resident_bytes()

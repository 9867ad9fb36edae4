"""Measures a config's model on the local device, or cross-compiles it for a GPU."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from attnseg.errors import require
from attnseg.filesystem import write_output
from attnseg.progress import report_phase
from attnseg.runtime.gpu_specs import GPU_SPECS
from attnseg.storage.outputs import HLO_HEADER, check_output

if TYPE_CHECKING:
    from attnseg.image_format import ImageFormat

_PROGRAM_NAMES = ("train_step", "inference")


def profile_on_device(config: ConfigDict, batch_size: int) -> dict[str, Any]:
    """Count a model's parameters and MACs, and measure its inference memory and latency.

    Args:
        config: a complete config. The images have the size `augment.crop`.
        batch_size: the number of images in one timed call.

    Returns:
        The content of `attnseg profile --json`. Each key's suffix gives its unit.
    """
    _check_batch_size(batch_size)
    config, image_format, results = _resolve_config(config)

    from attnseg.inference.profiling import profile_model
    from attnseg.models.factory import build_model
    from attnseg.training.model_config import get_model_arguments

    model = build_model(**get_model_arguments(config, results["num_classes"], image_format))
    with report_phase("Compiling and timing the model"):
        profile = profile_model(model, config.augment.crop, batch_size)
    return results | {
        "params_m": profile.params_m,
        "prediction_params_m": profile.prediction_params_m,
        "table4_params_m": profile.table4_params_m,
        "frozen_params_m": profile.frozen_params_m,
        "conv_gmacs": profile.conv_gmacs,
        "gmacs": profile.gmacs,
        "memory_gib": profile.memory_gib,
        "latency_ms": profile.latency_ms,
        "batch_size": profile.batch_size,
        "dtype": profile.dtype,
        "device": profile.device,
    }


def profile_for_gpu(
    config: ConfigDict,
    batch_size: int,
    target: str,
    memory_fraction: float,
    hlo_directory: Path | None = None,
) -> dict[str, Any]:
    """Compile the training step and inference for a GPU, and count their memory and kernels.

    Args:
        config: a complete config. The images have the size `augment.crop`.
        batch_size: the inference batch size. Training uses `train.batch_size`.
        target: a key of `GPU_SPECS`.
        memory_fraction: the fraction of the GPU's memory that JAX may allocate.
        hlo_directory: if given, write the optimized HLO of both programs there.

    Returns:
        The content of `attnseg profile --target --json`.
    """
    _check_batch_size(batch_size)
    if hlo_directory:
        require(
            not hlo_directory.is_file(),
            f"`hlo_directory` is the file {hlo_directory}. Choose a directory.",
        )
        for name in _PROGRAM_NAMES:
            check_output(hlo_directory / f"{name}.txt", "`hlo_directory`", "hlo")
    config, image_format, results = _resolve_config(config)

    from attnseg.runtime.hlo_counts import list_kernels
    from attnseg.runtime.memory import get_peak_bytes
    from attnseg.training.builders import check_config
    from attnseg.training.profiling import lower_for_gpu

    check_config(config)
    spec = GPU_SPECS[target]
    available_bytes = memory_fraction * spec.memory_bytes
    with report_phase("Tracing the model"):
        dtype, lowered = lower_for_gpu(
            config, results["num_classes"], spec, batch_size, image_format
        )
    results |= {"dtype": dtype, "device": spec.name, "available_gib": available_bytes / 2**30}
    batch_sizes = (config.train.batch_size, batch_size)
    for name, program_batch_size in zip(_PROGRAM_NAMES, batch_sizes, strict=True):
        with report_phase(f"Compiling {name} for {spec.name}"):
            program = lowered[name].compile()
        hlo_text = program.as_text() or ""
        if hlo_directory:
            write_output(hlo_directory / f"{name}.txt", HLO_HEADER + hlo_text)
        kernels = list_kernels(hlo_text)
        results[name] = {
            "batch_size": program_batch_size,
            "memory_gib": get_peak_bytes(program) / 2**30,
            "fits": get_peak_bytes(program) < available_bytes,
            "kernels": len(kernels),
            "traffic_gb": sum(kernel.byte_count for kernel in kernels) / 1e9,
        }
    return results


def _check_batch_size(batch_size: int) -> None:
    require(batch_size > 0, f"`batch_size` is {batch_size}; it must be above 0.")


def _resolve_config(config: ConfigDict) -> tuple[ConfigDict, "ImageFormat", dict[str, Any]]:
    """Return the auto-configured config, the image format, and the fields that name the model."""
    with report_phase("Importing JAX"):
        from attnseg.data.transforms import Augmentation
        from attnseg.models.factory import get_backbone_name
        from attnseg.training.auto_config import resolve_config_and_dataset

    config, dataset = resolve_config_and_dataset(config)
    description = {
        "head": config.model.head,
        "backbone": get_backbone_name(config.model.head, config.model.backbone),
        "num_classes": len(dataset.label_schema.classes),
        "size": Augmentation.from_config(config).crop,
    }
    return config, dataset.image_format, description

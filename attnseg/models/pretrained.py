"""Downloads and reads a backbone's pretrained weights, and converts them from PyTorch's layout."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from attnseg.constants import count_input_channels
from attnseg.errors import AttnsegError, get_first_line, require
from attnseg.filesystem import expand_path
from attnseg.image_format import RGB_FORMAT, ImageFormat
from attnseg.models.backbones.spec import BackboneSpec, StateDict, VariablePath
from attnseg.models.input_bands import adapt_rgb_kernel, is_input_kernel
from attnseg.models.segmenter import Variables
from attnseg.models.torch_checkpoint import read_state_dict
from attnseg.progress import report_phase

# The default of `model.weights`, which selects the backbone's `default_weights`.
DEFAULT_WEIGHTS = "timm/{backbone}.tv_in1k"

_PICKLE_SUFFIXES = (".pth", ".pt", ".bin")
_RANDOM_WEIGHTS_HINT = "`model.pretrained=False` for random weights"
_WEIGHTS_HINT = (
    "Set `model.weights` to a safetensors file, .pth file or Hugging Face repository for this "
    f"backbone, or {_RANDOM_WEIGHTS_HINT} (in attnseg.create, both are `pretrained`)."
)


def resolve_weights_source(template: str, name: str, spec: BackboneSpec, description: str) -> str:
    """Resolve `model.weights` to the location of a backbone's pretrained weights.

    Args:
        template: `DEFAULT_WEIGHTS`, or a file or repository, which may contain "{backbone}".
        name: the backbone's name, which replaces "{backbone}".
        spec: the backbone's spec.
        description: a phrase that identifies the backbone in error messages.

    Returns:
        A file path or a Hugging Face repository.
    """
    is_default = template == DEFAULT_WEIGHTS
    require(
        spec.get_torch_name and (spec.default_weights or not is_default),
        f"There are no pretrained weights for {description}, which defines no "
        f"{'default_weights' if is_default else 'get_torch_name'}. Set {_RANDOM_WEIGHTS_HINT} "
        "(in attnseg.create, `pretrained=False`).",
    )
    return spec.default_weights if is_default else template.replace("{backbone}", name)


def read_backbone_weights(
    source: str, spec: BackboneSpec, shapes: Variables, image_format: ImageFormat = RGB_FORMAT
) -> Variables:
    """Read a checkpoint, which must match the backbone completely.

    Args:
        source: a safetensors file, a `.pth` file or a Hugging Face repository.
        spec: the backbone's spec, which must have `get_torch_name`.
        shapes: the backbone's variables, by collection. Only their shapes are read.
        image_format: the model's input format. An RGB input kernel is adapted to its bands.

    Returns:
        float32 NumPy arrays, in the structure of `shapes`.
    """
    get_name = spec.get_torch_name
    assert get_name
    tensors = _read_tensors(source)
    if spec.convert_state_dict:
        tensors = spec.convert_state_dict(tensors)
    channel_count = count_input_channels(image_format.channel_count)
    for path in flatten_dict(shapes["params"]):
        if is_input_kernel(("backbone", *path), spec) and (name := get_name(path)) in tensors:
            tensors[name] = _adapt_input_tensor(tensors[name], channel_count)
    variables, errors = load_state_dict(shapes, tensors, get_name, re.compile(spec.unused_tensors))
    require(
        not errors,
        f"{source} does not match the backbone in {len(errors)} tensors: "
        f"{', '.join(errors[:3])}. {_WEIGHTS_HINT}",
    )
    return variables


def load_state_dict(
    shapes: Variables,
    tensors: StateDict,
    get_name: Callable[[VariablePath], str],
    unused_pattern: re.Pattern[str],
) -> tuple[Variables, list[str]]:
    """Convert a PyTorch state dict to Flax variables.

    Args:
        shapes: the expected variables, by collection. Only their shapes are read.
        tensors: the state dict.
        get_name: maps a variable's path below its collection to a key of `tensors`.
        unused_pattern: matches the keys of `tensors` that need no variable.

    Returns:
        The float32 variables, and a message for each missing, unexpected or wrong-shape tensor.
    """
    arrays = {}
    errors = []
    remaining = dict(tensors)
    for path, expected in flatten_dict(shapes).items():
        name = get_name(path[1:])
        if name not in remaining:
            errors.append(f"{name} is missing")
            continue
        array = remaining.pop(name).astype(np.float32)
        is_kernel = path[-1] == "kernel" and array.ndim >= 2
        if is_kernel:
            array = convert_kernel_to_hwio(array, flatten=expected.shape[:2] == (1, 1))
        if array.shape != expected.shape:
            layout = " in HWIO layout" if is_kernel else ""
            errors.append(f"{name} has shape {array.shape}{layout}; expected {expected.shape}")
        arrays[path] = array
    errors += [f"{name} is unexpected" for name in remaining if not unused_pattern.fullmatch(name)]
    return unflatten_dict(arrays), errors


def convert_kernel_to_hwio(tensor: np.ndarray, flatten: bool) -> np.ndarray:
    """Convert a PyTorch weight to a Flax kernel.

    Args:
        tensor: `[out, in, h, w]`, or `[out, in]`.
        flatten: whether the Flax layer is 1x1, as dense layers and patch embeddings are.

    Returns:
        `[1, 1, h * w * in, out]` if `flatten`, and otherwise `[h, w, in, out]` or `[in, out]`.
    """
    kernel = np.moveaxis(tensor, (1, 0), (-2, -1))
    return kernel.reshape(1, 1, -1, len(tensor)) if flatten else kernel


def _adapt_input_tensor(tensor: np.ndarray, channel_count: int) -> np.ndarray:
    """Convert `[out, 3, h, w]` to `[out, channel_count, h, w]`, or return it unchanged."""
    if channel_count == 3 or tensor.ndim != 4 or tensor.shape[1] != 3:
        return tensor
    return adapt_rgb_kernel(tensor.transpose(2, 3, 1, 0), channel_count).transpose(3, 2, 0, 1)


def _read_tensors(source: str) -> StateDict:
    path = expand_path(source)
    is_file_name = path.exists() or path.suffix in (".safetensors", *_PICKLE_SUFFIXES)
    if not is_file_name and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        path = _download_weights(source)
    require(path.is_file(), f"There is no weights file at {source!r}. {_WEIGHTS_HINT}")
    if path.suffix in _PICKLE_SUFFIXES:
        return read_state_dict(path)
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise AttnsegError(
            f"{path} is not a valid safetensors file ({error}). {_WEIGHTS_HINT}"
        ) from None


def _download_weights(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # Slow to import.

    try:
        cached = try_to_load_from_cache(repository, "model.safetensors")  # Opens no connection.
        if isinstance(cached, str):
            return Path(cached)
        with report_phase(f"Downloading {repository}"):
            return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The Hub library and its HTTP client have no common error class.
        cause = _explain_download_error(repository, error)
        raise AttnsegError(f"Could not download {repository}: {cause}. {_WEIGHTS_HINT}") from None


def _explain_download_error(repository: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE or isinstance(error.__cause__, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set. Unset it to download"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"it is gated. Accept its terms at https://huggingface.co/{repository}, and set "
            "HF_TOKEN to your access token"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "the repository was not found. Check its spelling or, if it is private, set HF_TOKEN"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"the Hub cannot be reached ({get_first_line(error.__cause__ or error)})"
    if isinstance(error, errors.EntryNotFoundError):
        return "it has no model.safetensors"
    return get_first_line(error).rstrip(".")

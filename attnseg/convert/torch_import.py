"""Infers a PyTorch checkpoint's architecture from its tensors, and converts its weights."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict

from attnseg.convert import mmseg_config
from attnseg.convert.external_model import make_label_schema
from attnseg.convert.torch_names import UNUSED_TENSOR_PATTERN, get_checkpoint_name
from attnseg.data.datasets import DATASETS
from attnseg.errors import AttnsegError, require
from attnseg.labels import LabelSchema, get_ignore_index
from attnseg.models.backbones.resnet import BLOCK_COUNTS
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.models.pretrained import load_state_dict
from attnseg.models.segmenter import Variables
from attnseg.models.torch_checkpoint import STATE_DICT_KEYS, LazyTensor, read_torch_checkpoint

StateDict = dict[str, np.ndarray]

_DEFAULT_OUTPUT_STRIDE = 8
_MAX_LISTED_MISMATCHES = 3
# Keyed by whether the blocks are bottlenecks, and by the number of blocks in stage 3.
_RESNET_DEPTHS = {(depth >= 50, counts[2]): depth for depth, counts in BLOCK_COUNTS.items()}
# The components that DataParallel, torch.compile and training wrappers add to tensor names.
_WRAPPER_PREFIX_PATTERN = re.compile(r"(?<![^.])(module|model|net|network|_orig_mod)\.")
_NO_STATE_DICT_MESSAGE = "The checkpoint contains no state dict."


class ImportedModel(NamedTuple):
    """A model that was converted from a PyTorch checkpoint."""

    library: str  # "torchvision" or "mmsegmentation".
    model_arguments: dict[str, Any]  # For `build_model`.
    variables: Variables
    dataset_name: str  # The built-in data set with these classes, or "folder".
    label_schema: LabelSchema
    is_config_assumed: bool  # True for mmsegmentation if neither config nor output stride is given.


def convert_checkpoint(
    path: Path, output_stride: int | None = None, class_names: list[str] | None = None
) -> ImportedModel:
    """Read a checkpoint of torchvision or mmsegmentation, and convert it to a Flax model.

    Args:
        path: a .pth or safetensors file.
        output_stride: the output stride of a checkpoint that has no config.
        class_names: the names of the classes, which replace those in the checkpoint.

    Returns:
        The model's build arguments, variables and classes.
    """
    checkpoint = read_torch_checkpoint(path)
    try:
        return _convert_contents(checkpoint, output_stride, class_names)
    except (AttnsegError, KeyError) as error:
        cause = f"The checkpoint has no {error.args[0]}." if isinstance(error, KeyError) else error
        raise AttnsegError(
            f"Cannot import {path}. {cause} The supported models are torchvision's FCN and "
            "mmsegmentation's FCN, PSPNet and DANet, with a ResNet backbone."
        ) from None


def _convert_contents(
    checkpoint: Any, output_stride: int | None, class_names: list[str] | None
) -> ImportedModel:
    require(isinstance(checkpoint, dict) and checkpoint, _NO_STATE_DICT_MESSAGE)
    meta = checkpoint["meta"] if isinstance(checkpoint.get("meta"), dict) else {}
    state_dict = _normalize_state_dict(_find_state_dict(checkpoint))
    is_mmseg = any(name.startswith("decode_head.") for name in state_dict)
    config_text = str(meta.get("cfg") or meta.get("config") or "")
    if config_text:
        config_stride = mmseg_config.read_output_stride(config_text)
        require(
            output_stride in (None, config_stride),
            f"`output_stride` is {output_stride}, but the checkpoint's config has {config_stride}. "
            "Remove `output_stride`.",
        )
        output_stride = config_stride
    model_arguments: dict[str, Any] = {
        **_infer_backbone_arguments(state_dict, is_mmseg),
        **_infer_head_arguments(state_dict, is_mmseg),
        "output_stride": output_stride or _DEFAULT_OUTPUT_STRIDE,
    }
    variables = _convert_state_dict(state_dict, model_arguments, is_mmseg)
    dataset_name, label_schema = _choose_classes(meta, model_arguments["num_classes"], class_names)
    if _uses_reduce_zero_label(meta, config_text):
        dataset_name = "folder"
        label_schema = _shift_mask_values(label_schema)
    return ImportedModel(
        library="mmsegmentation" if is_mmseg else "torchvision",
        model_arguments=model_arguments,
        variables=variables,
        dataset_name=dataset_name,
        label_schema=label_schema,
        is_config_assumed=is_mmseg and output_stride is None,
    )


def _find_state_dict(checkpoint: dict[Any, Any]) -> dict[Any, Any]:
    """Return the entry of `checkpoint` that has a backbone's tensors, or else `checkpoint`."""
    candidate_keys = [
        key
        for key, value in checkpoint.items()
        if isinstance(value, dict) and any("backbone." in str(name) for name in value)
    ]
    for key in STATE_DICT_KEYS:
        if isinstance(checkpoint.get(key), dict) and (key in candidate_keys or not candidate_keys):
            return checkpoint[key]
    require(
        len(candidate_keys) < 2,
        f"The checkpoint has a state dict under each of the keys {candidate_keys}. Save the one to "
        "import in a separate file.",
    )
    return checkpoint[candidate_keys[0]] if candidate_keys else checkpoint


def _normalize_state_dict(entries: dict[Any, Any]) -> StateDict:
    """Remove wrapper prefixes from the names, and read the tensors as float32 arrays."""
    require(entries, _NO_STATE_DICT_MESSAGE)
    state_dict = {}
    for name, value in entries.items():
        normalized_name = _WRAPPER_PREFIX_PATTERN.sub("", str(name))
        require(
            normalized_name not in state_dict,
            f"The state dict has {normalized_name} under several prefixes.",
        )
        require(
            isinstance(value, LazyTensor | np.ndarray),
            f"The state dict's entry {name} is not a tensor.",
        )
        try:
            state_dict[normalized_name] = np.asarray(value, np.float32)
        except (ValueError, TypeError, AttributeError, MemoryError):
            raise AttnsegError(f"The tensor {name} is corrupt.") from None
    return state_dict


def _infer_backbone_arguments(state_dict: StateDict, is_mmseg: bool) -> dict[str, Any]:
    has_bottlenecks = "backbone.layer1.0.conv3.weight" in state_dict
    stage3_block_count = _count_tensors(state_dict, r"backbone\.layer3\.\d+\.conv1\.weight")
    depth = _RESNET_DEPTHS.get((has_bottlenecks, stage3_block_count), 0)
    require(depth, f"The backbone is not a ResNet with a depth in {sorted(BLOCK_COUNTS)}.")
    return {
        "backbone": f"resnet{depth}",
        "deep_stem": "backbone.stem.0.weight" in state_dict,
        # mmsegmentation dilates only the first convolution of a basic block.
        "dilate_second": has_bottlenecks or not is_mmseg,
    }


def _infer_head_arguments(state_dict: StateDict, is_mmseg: bool) -> dict[str, Any]:
    classifier_name = "decode_head.conv_seg.weight" if is_mmseg else "classifier.4.weight"
    classifier = state_dict[classifier_name]
    require(
        classifier.ndim == 4 and len(classifier) > 1,
        f"{classifier_name} has shape {classifier.shape}; expected a convolution kernel with at "
        "least two classes.",
    )
    arguments = {"head": "fcn", "num_classes": len(classifier), "width": classifier.shape[1]}
    if "decode_head.psp_modules.0.1.conv.weight" in state_dict:
        return arguments | {"head": "psp"}
    if (query_kernel := state_dict.get("decode_head.pam.query_project.weight")) is not None:
        return arguments | {"head": "danet", "key_width": len(query_kernel)}
    conv_count = _count_tensors(state_dict, r"decode_head\.convs\.\d+\.conv\.weight")
    return arguments | {
        "convs": max(conv_count, 1),
        "join_input": "decode_head.conv_cat.conv.weight" in state_dict,
    }


def _count_tensors(state_dict: StateDict, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in state_dict)


def _convert_state_dict(
    state_dict: StateDict, model_arguments: dict[str, Any], is_mmseg: bool
) -> Variables:
    """Convert the tensors to Flax variables, and reject missing, extra or misshapen ones."""
    shapes = get_variable_shapes(build_model(**model_arguments))
    batch_norm_layers = {path[:-1] for path in flatten_dict(shapes["batch_stats"])}

    def get_tensor_name(path: tuple[str, ...]) -> str:
        has_batch_norm = path[:-1] in batch_norm_layers
        return get_checkpoint_name(path, is_mmseg, has_batch_norm, model_arguments["deep_stem"])

    variables, mismatches = load_state_dict(
        shapes, state_dict, get_tensor_name, UNUSED_TENSOR_PATTERN
    )
    require(
        not mismatches,
        f"The tensors do not match {model_arguments['head']} on {model_arguments['backbone']} "
        f"(mismatches: {len(mismatches)}): {', '.join(mismatches[:_MAX_LISTED_MISMATCHES])}.",
    )
    return variables


def _choose_classes(
    meta: dict[str, Any], class_count: int, class_names: list[str] | None
) -> tuple[str, LabelSchema]:
    """Return the data set's name and label schema.

    Without any names, 21 classes are assumed to be VOC's and 19 to be Cityscapes'.
    """
    if not class_names:
        dataset_meta = meta.get("dataset_meta") or {"classes": meta.get("CLASSES")}
        stored_names = dataset_meta.get("classes")
        if not isinstance(stored_names, list | tuple):
            stored_names = []
        class_names = [str(name).strip() for name in stored_names]
        require(
            not class_names
            or len(class_names) == len(set(filter(None, class_names))) == class_count,
            f"The checkpoint does not have a unique name for each of its {class_count} classes. "
            "Give the names with `classes`.",
        )
    for dataset in (DATASETS["voc"], DATASETS["cityscapes"]):
        dataset_classes = list(dataset.label_schema.classes)
        if len(dataset_classes) == class_count and class_names in ([], dataset_classes):
            return dataset.name, dataset.label_schema
    class_names = class_names or [str(index) for index in range(class_count)]
    return "folder", make_label_schema(class_names, class_count)


def _uses_reduce_zero_label(meta: dict[str, Any], config_text: str) -> bool:
    """Return whether training ignored the mask value 0, and subtracted 1 from the others."""
    reduce_zero_label = (meta.get("dataset_meta") or {}).get("reduce_zero_label")
    return (
        mmseg_config.has_reduce_zero_label(config_text)
        if reduce_zero_label is None
        else bool(reduce_zero_label)
    )


def _shift_mask_values(label_schema: LabelSchema) -> LabelSchema:
    """Give class `i` the mask value `i + 1`, and ignore 0 and the ignore index."""
    class_count = len(label_schema.classes)
    ignored_values = dict.fromkeys((0, get_ignore_index(class_count)))
    label_map = ignored_values | {index + 1: index for index in range(class_count)}
    return dataclasses.replace(label_schema, label_map=label_map, style="grey")

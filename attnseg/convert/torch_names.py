"""Maps Flax variable paths to the tensor names of torchvision and mmsegmentation."""

import re

from attnseg.models.backbones.resnet import get_torch_name
from attnseg.models.backbones.spec import TORCH_NORM_NAMES
from attnseg.models.heads.psp import PYRAMID_BINS

# Tensors that are not imported. Only training uses the auxiliary heads and the batch counters, and
# the softmax of position attention is invariant to the bias of the keys.
UNUSED_TENSOR_PATTERN = re.compile(
    r"(aux_classifier|auxiliary_head)\..*"
    r"|decode_head\.pam\.key_project\.bias"
    r"|.*\.num_batches_tracked"
)

# Each maps a regular expression for a head's Flax layer to a template of the PyTorch module's
# name. A template with two names gives a convolution and its batch norm.
_TORCHVISION_HEAD_MODULES = {
    "reduce": "classifier.0 classifier.1",
    "classifier.conv": "classifier.4",
}
_MMSEG_HEAD_MODULES = {
    "classifier.conv": "conv_seg",
    "reduce": "convs.0",
    r"refine(\d+)": r"convs.\1",
    "join": "conv_cat",
    **{f"pyramid.bins{bins}": f"psp_modules.{index}.1" for index, bins in enumerate(PYRAMID_BINS)},
    "pyramid.project": "bottleneck",
    "([pc]am)_reduce": r"\1_in_conv",
    "([pc]am)_refine": r"\1_out_conv",
    "([pc]am)": r"\1.gamma",
    r"pam\.(\w+)": r"pam.\1_project",
    "aux_([pc]am).conv": r"\1_conv_seg",
}
# The index of each of timm's deep stem modules in mmsegmentation's sequential `stem`.
_MMSEG_STEM_INDICES = {
    "conv1.0": 0,
    "conv1.1": 1,
    "conv1.3": 3,
    "conv1.4": 4,
    "conv1.6": 6,
    "bn1": 7,
}
_PARAMETER_NAMES = {"kernel": "weight", "gate": "scale"}


def get_checkpoint_name(
    path: tuple[str, ...], is_mmseg: bool, has_batch_norm: bool, deep_stem: bool
) -> str:
    """Find the name of the PyTorch tensor that corresponds to a Flax variable.

    Args:
        path: the variable's path without its collection, such as `("head", "reduce", "kernel")`.
        is_mmseg: True for mmsegmentation, and False for torchvision.
        has_batch_norm: whether the variable's layer is a convolution with batch norm.
        deep_stem: whether the backbone has three 3x3 convolutions as its stem.

    Returns:
        The key in the state dict, such as "decode_head.convs.0.conv.weight".
    """
    component, *layer_path, variable_name = path
    if component == "backbone":
        module, _, tensor_name = get_torch_name((*layer_path, variable_name)).rpartition(".")
        if deep_stem and module in _MMSEG_STEM_INDICES:
            module = f"stem.{_MMSEG_STEM_INDICES[module]}"
        return f"backbone.{module}.{tensor_name}"

    templates = _MMSEG_HEAD_MODULES if is_mmseg else _TORCHVISION_HEAD_MODULES
    prefix = "decode_head." if is_mmseg else ""
    (match,) = filter(None, (re.fullmatch(pattern, ".".join(layer_path)) for pattern in templates))
    modules = [prefix + name for name in match.expand(templates[match.re.pattern]).split()]
    if not has_batch_norm:
        return f"{modules[0]}.{_PARAMETER_NAMES.get(variable_name, variable_name)}"
    if len(modules) == 1:  # An mmcv ConvModule contains both.
        modules = [f"{modules[0]}.conv", f"{modules[0]}.bn"]
    conv_module, norm_module = modules
    if variable_name == "kernel":
        return f"{conv_module}.weight"
    return f"{norm_module}.{TORCH_NORM_NAMES[variable_name]}"

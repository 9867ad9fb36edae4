"""`BackboneSpec`: what the model factory and the weight loader need to know about a backbone."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnseg.constants import MEAN_RGB, STD_RGB
from attnseg.models.features import STAGE_NAMES

VariablePath = tuple[str, ...]
StateDict = dict[str, np.ndarray]  # PyTorch tensors, by name.

# The PyTorch name of each of `ConvBN`'s batch norm variables.
TORCH_NORM_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
# The ImageNet classifier and the batch norm counters in a timm or torchvision checkpoint.
UNUSED_CNN_TENSORS = (
    r"(fc|head\.fc|pre_logits\.fc\d|classifier\.\d)\.(weight|bias)|.*\.num_batches_tracked"
)


@dataclass(frozen=True)
class BackboneSpec:
    """The description of one backbone. Only `module_class` is required.

    Attributes:
        module_class: a linen module that is called as `(images, ctx)`, with normalized
            `[N, H, W, C]` images, and returns the dict that `models/features.py` describes. For
            layer-wise learning-rate decay and for `frozen="lower_half"`, it also needs a field
            `depth` and a method `count_layers_above(submodule_name)`.
        fixed_fields: the constructor arguments that define this variant, such as its depth.
        options: the `model.*` config fields that apply. Each is a constructor argument, except
            `rematerialise`, which the module reads from the context.
        feature_names: the keys of the module's result.
        freeze_modes: the valid values of `model.frozen`.
        input_layers: the submodules whose kernel is applied to the image. They are adapted to
            images that are not RGB.
        pixel_mean: the RGB mean that the pretrained weights expect, from 0 to 255.
        pixel_std: the corresponding standard deviation.
        default_weights: the Hugging Face repository for `pretrained=True`, or "" if none.
        get_torch_name: maps a variable path below the backbone to a checkpoint's tensor name, and
            raises `KeyError` for an unknown path. If None, no checkpoint can be loaded.
        unused_tensors: a regular expression for the checkpoint tensors to ignore.
        convert_state_dict: rewrites a checkpoint's tensors before they are matched by name.
    """

    module_class: Any
    fixed_fields: Mapping[str, Any] = field(default_factory=dict)
    options: Collection[str] = ()
    feature_names: Collection[str] = STAGE_NAMES
    freeze_modes: Collection[str] = ("nothing", "backbone")
    input_layers: Collection[str] = ()
    pixel_mean: tuple[float, float, float] = MEAN_RGB
    pixel_std: tuple[float, float, float] = STD_RGB
    default_weights: str = ""
    get_torch_name: Callable[[VariablePath], str] | None = None
    unused_tensors: str = ""
    convert_state_dict: Callable[[StateDict], StateDict] | None = None


def get_conv_bn_torch_name(conv_name: str, norm_name: str, variable_name: str) -> str:
    """Map a variable of a `ConvBN` to its name in a PyTorch checkpoint.

    Args:
        conv_name: the PyTorch convolution module.
        norm_name: the PyTorch batch norm module.
        variable_name: "kernel", "scale", "bias", "mean" or "var".

    Returns:
        A key of the state dict.
    """
    if variable_name == "kernel":
        return f"{conv_name}.weight"
    return f"{norm_name}.{TORCH_NORM_NAMES[variable_name]}"

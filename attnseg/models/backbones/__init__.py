"""The backbone registry. A new backbone is one file and one entry in `BACKBONES`."""

import inspect
from typing import Any

from attnseg.errors import AttnsegError, require_choice
from attnseg.models.backbones import resnet, vgg, vit
from attnseg.models.backbones.spec import BackboneSpec
from attnseg.models.custom_modules import (
    format_reference,
    get_field_defaults,
    import_module_class,
    is_custom_reference,
)

BACKBONES: dict[str, BackboneSpec] = {
    "resnet18": resnet.make_spec(18),
    "resnet34": resnet.make_spec(34),
    "resnet50": resnet.make_spec(50),
    "resnet101": resnet.make_spec(101),
    "resnet152": resnet.make_spec(152),
    "dinov2s": vit.make_spec(384, 12, "facebook/dinov2-small"),
    "dinov2b": vit.make_spec(768, 12, "facebook/dinov2-base"),
    "dinov2l": vit.make_spec(1024, 24, "facebook/dinov2-large"),
}
# The encoders of `segnet` ("vgg16_bn") and `unet` ("plain"). `model.backbone` cannot select them.
HEAD_ENCODERS: dict[str, BackboneSpec] = {"vgg16_bn": vgg.VGG16_SPEC, "plain": vgg.UNET_SPEC}

# The fields of `BackboneSpec` that a user's backbone class may define as class attributes.
_CUSTOM_SPEC_FIELDS = (
    "feature_names",
    "freeze_modes",
    "input_layers",
    "pixel_mean",
    "pixel_std",
    "default_weights",
    "get_torch_name",
    "unused_tensors",
)


def get_backbone_spec(backbone: str | type) -> BackboneSpec:
    """Look up a registered backbone, or import and describe a user's class.

    Args:
        backbone: a key of `BACKBONES`, a linen module class, or "module:Class".

    Returns:
        Its spec.
    """
    if not is_custom_reference(backbone):
        require_choice("backbone", backbone, BACKBONES)
        return BACKBONES[str(backbone)]
    module_class = import_module_class("backbone", backbone)
    try:
        inspect.signature(module_class.__call__).bind("self", "images", "ctx")
    except TypeError:
        raise AttnsegError(
            f"The backbone {format_reference(backbone)} must define __call__(self, images, ctx)."
        ) from None
    return _make_custom_spec(module_class)


def identify_backbone(module: Any) -> tuple[str, BackboneSpec]:
    """Find the name and the spec of a constructed backbone.

    Args:
        module: a backbone module, or a head's encoder.

    Returns:
        The registered name, or "module:Class" for a user's class, and the spec.
    """
    for name, spec in (BACKBONES | HEAD_ENCODERS).items():
        if type(module) is spec.module_class and all(
            getattr(module, field) == value for field, value in spec.fixed_fields.items()
        ):
            return name, spec
    return format_reference(type(module)), _make_custom_spec(type(module))


def _make_custom_spec(module_class: Any) -> BackboneSpec:
    attributes = {
        name: getattr(module_class, name)
        for name in _CUSTOM_SPEC_FIELDS
        if hasattr(module_class, name)
    }
    options = ("output_stride",) if "output_stride" in get_field_defaults(module_class) else ()
    return BackboneSpec(module_class, options=options, **attributes)

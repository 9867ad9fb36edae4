"""Builds a `Segmenter` from names and options, and initializes its variables."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp

from attnseg.errors import require, require_choice, require_positive
from attnseg.image_format import RGB_FORMAT, ImageFormat
from attnseg.models.backbones import get_backbone_spec, identify_backbone
from attnseg.models.backbones.spec import BackboneSpec
from attnseg.models.backbones.vit import PATCH_SIZE, DetailBranch
from attnseg.models.custom_modules import (
    create_module,
    format_reference,
    get_field_defaults,
    is_custom_reference,
    serialize_options,
)
from attnseg.models.features import (
    STAGE_NAMES,
    has_own_encoder,
    require_features,
    select_feature_names,
)
from attnseg.models.heads import HEADS, get_default_output_stride, get_head_class
from attnseg.models.pretrained import DEFAULT_WEIGHTS, read_backbone_weights, resolve_weights_source
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.progress import report_phase
from attnseg.runtime.devices import get_target

_DEFAULT_BACKBONE = "resnet101"
_FREEZE_MODES = ("nothing", "batch_norm", "lower_half", "backbone")
# The defaults of the `build_model` arguments that apply to only some backbones.
_BACKBONE_OPTION_DEFAULTS = {
    "deep_stem": False,
    "multi_grid": (),
    "dilate_second": True,
    "patch_stride": PATCH_SIZE,
}


def create(
    *,
    head: str | type,
    backbone: str | type = _DEFAULT_BACKBONE,
    num_classes: int,
    key: jax.Array,
    pretrained: bool | str | PathLike[str] = True,
    **options: Any,
) -> tuple[Segmenter, Variables]:
    """Create a model with a randomly initialized head.

    Args:
        head: a name such as "apam", a linen module class, or "module:Class".
        backbone: a name such as "resnet50", a linen module class, or "module:Class".
        num_classes: the number of classes.
        key: the PRNG key for the random weights.
        pretrained: the backbone's weights: True for its default ones, a Hugging Face repository,
            a safetensors or `.pth` file, or False for random weights.
        **options: the other arguments of `build_model`, such as `output_stride`, and the head's
            options, such as `width`.

    Returns:
        The model, and its variables: a dict of "params" and "batch_stats".
    """
    model = build_model(head=head, backbone=backbone, num_classes=num_classes, **options)
    backbone_variables = {}
    if pretrained is not False:
        name, spec = identify_backbone(model.backbone)
        template = DEFAULT_WEIGHTS if pretrained is True else str(pretrained)
        source = resolve_weights_source(template, name, spec, _describe_backbone(head, backbone))
        shapes = {
            collection: tree["backbone"]
            for collection, tree in get_variable_shapes(model).items()
            if "backbone" in tree
        }
        backbone_variables = read_backbone_weights(source, spec, shapes, model.image_format)
    with report_phase("Initializing the weights"):
        return model, _initialize_variables(model, key, backbone_variables)


def build_model(
    *,
    head: str | type,
    backbone: str | type = _DEFAULT_BACKBONE,
    num_classes: int,
    output_stride: int | None = None,
    deep_stem: bool = False,
    multi_grid: Sequence[int] = (),
    dilate_second: bool = True,
    patch_stride: int = PATCH_SIZE,
    scale: float = 1.0,
    dtype: str = "auto",
    frozen: str = "nothing",
    rematerialise: bool = False,
    image_format: ImageFormat | Mapping[str, Any] = RGB_FORMAT,
    backbone_options: Mapping[str, Any] | None = None,
    head_options: Mapping[str, Any] | None = None,
    **head_keywords: Any,
) -> Segmenter:
    """Build a model without variables. An option that its backbone lacks must keep its default.

    Args:
        head: a key of `HEADS`, a linen module class, or "module:Class".
        backbone: a key of `BACKBONES`, a linen module class, or "module:Class". Ignored if the
            head has its own encoder.
        num_classes: the number of classes.
        output_stride: the stride of stage 4: 8, 16 or 32. By default, the head's published one.
        deep_stem: whether a ResNet starts with three 3x3 convolutions instead of one 7x7.
        multi_grid: the dilation of each block in a ResNet's stage 4.
        dilate_second: whether ResNet-18 and -34 dilate the second convolution of a block.
        patch_stride: the number of image pixels that a ViT patch spans.
        scale: the factor by which the model first resizes images; above 0, and at most 4.
        dtype: "float32", "bfloat16", or "auto" for bfloat16 where the device supports it.
        frozen: "nothing", "batch_norm", "lower_half" or "backbone".
        rematerialise: whether training applies gradient checkpointing to the backbone.
        image_format: the format of the input images, or its fields.
        backbone_options: the constructor arguments of a user's backbone class.
        head_options: the head's constructor arguments. Use this for a name such as `scale`.
        **head_keywords: further constructor arguments of the head.

    Returns:
        The model.
    """
    require_choice("dtype", dtype, ("auto", "float32", "bfloat16"))
    require_choice("frozen", frozen, _FREEZE_MODES)
    require_positive(num_classes=num_classes)
    require(0 < scale <= 4, f"`model.scale` is {scale}; it must be above 0, and at most 4.")
    if dtype == "auto":
        dtype = "bfloat16" if get_target().supports_bfloat16 else "float32"

    head_module = create_module(
        get_head_class(head),
        format_reference(head),
        {"num_classes": num_classes},
        {**head_keywords, **(head_options or {})},
        "head",
    )
    default_stride = get_default_output_stride(head)
    defaults = _BACKBONE_OPTION_DEFAULTS | {"output_stride": default_stride, "rematerialise": False}
    config_options = {
        "output_stride": default_stride if output_stride is None else output_stride,
        "deep_stem": deep_stem,
        "multi_grid": tuple(multi_grid),
        "dilate_second": dilate_second,
        "patch_stride": patch_stride,
        "rematerialise": rematerialise,
    }
    description = _describe_backbone(head, backbone)
    backbone_module, spec = _build_backbone(
        head_module, backbone, config_options, backbone_options or {}
    )
    for name, value in config_options.items():
        require(
            name in spec.options or value == defaults[name],
            f"`model.{name}` is {value!r}, but it does not apply to {description}. "
            f"Set `model.{name}={defaults[name]!r}`.",
        )
    require(
        frozen in spec.freeze_modes,
        f"`model.frozen` is {frozen!r}, which does not apply to {description}; choose one of: "
        f"{', '.join(spec.freeze_modes)}.",
    )
    return Segmenter(
        backbone_module,
        head_module,
        detail=_build_detail_branch(head_module, backbone_module, spec),
        dtype=dtype,
        scale=scale,
        frozen=frozen,
        rematerialise=rematerialise,
        image_format=ImageFormat.from_json(image_format),
    )


def get_build_arguments(model: Segmenter) -> dict[str, Any]:
    """Invert `build_model`.

    Args:
        model: a model from `build_model`, `create` or `load`.

    Returns:
        JSON values for which `build_model(**arguments) == model`. A user's class is "module:Class".
    """
    head_names = {head_class: name for name, head_class in HEADS.items()}
    head_class = type(model.head)
    arguments = {
        "head": head_names.get(head_class, format_reference(head_class)),
        "backbone": _DEFAULT_BACKBONE,
        "num_classes": model.head.num_classes,
        "output_stride": get_default_output_stride(head_class),
        **_BACKBONE_OPTION_DEFAULTS,
        "scale": model.scale,
        "dtype": jnp.dtype(model.dtype).name,
        "frozen": model.frozen,
        "rematerialise": model.rematerialise,
    }
    if not has_own_encoder(model.head):
        arguments["backbone"], spec = identify_backbone(model.backbone)
        fields = serialize_options(model.backbone, spec.fixed_fields)
        arguments |= {name: fields.pop(name) for name in spec.options if name in fields}
        if fields:
            arguments["backbone_options"] = fields
    head_options = serialize_options(model.head, ["num_classes"])
    if head_class in head_names:
        arguments |= head_options
    elif head_options:
        arguments["head_options"] = head_options
    if model.image_format != RGB_FORMAT:
        arguments["image_format"] = dataclasses.asdict(model.image_format)
    return json.loads(json.dumps(arguments))


def reset_ignored_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Reset the arguments that configs and stored models may contain although they have no effect.

    A config may set backbone options for a head that has its own encoder, and a stored model may
    have `dilate_second=False` with any backbone.

    Args:
        arguments: the arguments of `build_model`, from a config, a run or a bundle.

    Returns:
        A copy in which those arguments have their defaults.
    """
    result = dict(arguments)
    if has_own_encoder(get_head_class(result["head"])):
        result |= _BACKBONE_OPTION_DEFAULTS
        result["output_stride"] = get_default_output_stride(result["head"])
        result.pop("backbone_options", None)
        if is_custom_reference(result["backbone"]):
            result["backbone"] = _DEFAULT_BACKBONE
    elif "dilate_second" not in get_backbone_spec(result["backbone"]).options:
        result["dilate_second"] = True
    return result


def get_backbone_name(head: str | type, backbone: str | type) -> str:
    """Look up the name of the backbone that a model uses.

    Args:
        head: the `head` argument of `build_model`.
        backbone: its `backbone` argument.

    Returns:
        The name of the head's own encoder if it has one, and otherwise that of `backbone`.
    """
    head_class = get_head_class(head)
    name = format_reference(backbone)
    return getattr(head_class, "backbone_name", name) if has_own_encoder(head_class) else name


def get_head_defaults(head: str | type) -> dict[str, Any]:
    """Read the defaults of a head's options.

    Args:
        head: a key of `HEADS`, a linen module class, or "module:Class".

    Returns:
        The default values, by option name.
    """
    return get_field_defaults(get_head_class(head), ["num_classes"])


def get_variable_shapes(model: Segmenter) -> Variables:
    """Trace the model's initialization without allocating any arrays.

    Args:
        model: the model.

    Returns:
        Its variables, with a `jax.ShapeDtypeStruct` for each array.
    """
    return _initialize_variables.eval_shape(model, jax.ShapeDtypeStruct((2,), jnp.uint32), {})


def _describe_backbone(head: str | type, backbone: str | type) -> str:
    if has_own_encoder(get_head_class(head)):
        return f"the encoder of {format_reference(head)}"
    return f"the backbone {format_reference(backbone)}"


def _build_backbone(
    head: Any,
    backbone: str | type,
    config_options: dict[str, Any],
    custom_options: Mapping[str, Any],
) -> tuple[Any, BackboneSpec]:
    """Construct the backbone from `custom_options` and the `config_options` in its spec."""
    spec = get_backbone_spec(backbone)
    name = format_reference(backbone)
    if has_own_encoder(head):
        require(
            not (custom_options or is_custom_reference(backbone)),
            f"The head {type(head).__name__} has its own encoder, so it takes no custom "
            "`model.backbone` and no `model.backbone_options`. Remove them.",
        )
        encoder = head.make_backbone()
        return encoder, identify_backbone(encoder)[1]
    fields = {key: config_options[key] for key in spec.options if key != "rematerialise"}
    for option in custom_options:
        require(
            option not in fields,
            f"`model.backbone_options.{option}` does not apply to the backbone {name}. "
            f"Set `model.{option}` instead.",
        )
    fields |= spec.fixed_fields
    return create_module(spec.module_class, name, fields, custom_options, "backbone"), spec


def _build_detail_branch(head: Any, backbone: Any, spec: BackboneSpec) -> DetailBranch | None:
    """Return a detail branch if the backbone lacks only stage 1, and the head reads any stage.

    A head that reads only stage 4 does not use the branch, but stored models contain its variables.
    """
    available = list(spec.feature_names)
    lacks_only_stage1 = set(STAGE_NAMES) - set(available) == {"stage1"}
    if lacks_only_stage1:
        available.append("stage1")
    if not is_custom_reference(identify_backbone(backbone)[0]):
        require_features(head, backbone, available)  # A user's class is checked when it is called.
    reads_stages = any(name in STAGE_NAMES for name in select_feature_names(head, available))
    return DetailBranch(parent=None) if lacks_only_stage1 and reads_stages else None


@partial(jax.jit, static_argnames="model")
def _initialize_variables(
    model: Segmenter, key: jax.Array, backbone_variables: Variables
) -> Variables:
    """Initialize under `jit`, so that XLA skips the forward pass and any unused random weights."""
    images = jnp.zeros(model.make_image_spec(1, 32, 32).shape)
    variables = {"batch_stats": {}, **model.init(key, images, auxiliary=True)}
    for collection, tree in backbone_variables.items():
        variables[collection]["backbone"] = tree
    return variables

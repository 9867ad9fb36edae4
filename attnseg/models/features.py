"""The interface between a backbone and a head: named feature maps and token grids.

A backbone returns a dict. `stage1` to `stage4` are `[N, h, w, C]` feature maps at strides 4, 8, 16
and 32, or at the output stride if that is smaller. A vision transformer also returns `tokens2` to
`tokens4`, each a `TokenGrid` at the patch stride.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from attnseg.errors import require
from attnseg.models.layers import Context, compute_strided_sizes
from attnseg.ops import FeatureDict, FeatureMap, ValidSizes

STAGE_NAMES = ("stage1", "stage2", "stage3", "stage4")
TOKEN_GRID_NAMES = ("tokens2", "tokens3", "tokens4")

_FEATURE_STRIDES = (1, 2, 4, 8, 16, 32)


class TokenGrid(NamedTuple):
    """A feature map whose stride need not divide the padded image size.

    Attributes:
        tokens: `[N, h, w, C]`. The head receives only this array.
        valid_sizes: `[N, 2]` unpadded heights and widths in tokens, or None without padding.
    """

    tokens: FeatureMap
    valid_sizes: ValidSizes


BackboneOutputs = dict[str, FeatureMap | TokenGrid]


def has_own_encoder(head: Any) -> bool:
    """Test whether a head constructs its own backbone, as `unet` and `segnet` do.

    Args:
        head: a head module, or its class.

    Returns:
        True if it has the method `make_backbone`.
    """
    return hasattr(head, "make_backbone")


def select_feature_names(head: Any, available: Collection[str]) -> tuple[str, ...]:
    """Choose the backbone outputs that a head receives.

    Args:
        head: a head module.
        available: the names of the backbone's outputs.

    Returns:
        The head's `input_features`, or its `fallback_features` if one of those is unavailable.
        The default is the four stages, or all outputs of the head's own encoder.
    """
    default = available if has_own_encoder(head) else STAGE_NAMES
    names = getattr(head, "input_features", default)
    if not set(names) <= set(available):
        names = getattr(head, "fallback_features", names)
    return tuple(names)


def check_backbone_outputs(backbone: Any, outputs: Any, batch_size: int) -> None:
    """Raise `AttnsegError` unless a backbone returned a dict of NHWC arrays.

    Args:
        backbone: the backbone module, for error messages.
        outputs: its result.
        batch_size: the number of images that it was called with.
    """
    backbone_name = type(backbone).__name__
    require(
        isinstance(outputs, Mapping),
        f"The backbone {backbone_name} returned {type(outputs).__name__}; expected a dict of "
        '[N, h, w, C] arrays, with names such as "stage4".',
    )
    for name, output in outputs.items():
        shape: tuple[int, ...] = getattr(get_feature_map(output), "shape", ())
        require(
            len(shape) == 4 and shape[0] == batch_size,
            f"The backbone {backbone_name} returned {name} with shape {shape}; expected "
            f"[{batch_size}, h, w, C].",
        )


def get_feature_map(output: FeatureMap | TokenGrid) -> FeatureMap:
    """Extract the array from a backbone output.

    Args:
        output: a feature map or a token grid.

    Returns:
        `[N, h, w, C]`.
    """
    return output.tokens if isinstance(output, TokenGrid) else output


def require_features(head: Any, backbone: Any, available: Collection[str]) -> None:
    """Raise `AttnsegError` unless the backbone provides every feature that the head reads.

    Args:
        head: a head module.
        backbone: the backbone module, for error messages.
        available: the names of the backbone's outputs.
    """
    missing = [name for name in select_feature_names(head, available) if name not in available]
    require(
        not missing,
        f"The head {type(head).__name__} reads {', '.join(missing)}, but the backbone "
        f"{type(backbone).__name__} returns only: {', '.join(available)}. Choose another backbone, "
        "or change the head's input_features.",
    )


def prepare_head_inputs(
    head: Any, outputs: BackboneOutputs, ctx: Context, padded_shape: tuple[int, ...]
) -> tuple[FeatureDict, Context]:
    """Select a head's features, and record the valid sizes of its token grids in the context.

    Args:
        head: a head module.
        outputs: the backbone's outputs.
        ctx: the context of the forward pass.
        padded_shape: the height and width of the backbone's input, in pixels.

    Returns:
        The head's two arguments: the `[N, h, w, C]` features by name, and the context.
    """
    names = select_feature_names(head, outputs)
    features = {name: get_feature_map(x) for name, x in outputs.items() if name in names}
    if ctx.sizes is None:
        return features, ctx

    grids = {name: grid for name in names if isinstance(grid := outputs[name], TokenGrid)}
    # The context looks up valid sizes by shape, so a grid with a stage's shape gets a padding row.
    stage_strides = _FEATURE_STRIDES if len(grids) < len(names) else ()
    stage_shapes = [compute_strided_sizes(padded_shape, None, s)[0] for s in stage_strides]
    explicit_sizes: dict[tuple[int, ...], ValidSizes] = {}
    for name, grid in grids.items():
        if grid.tokens.shape[1:3] in stage_shapes:
            features[name] = jnp.pad(grid.tokens, ((0, 0), (0, 1), (0, 0), (0, 0)))
        for stride in _FEATURE_STRIDES:  # The head may apply strided convolutions to the grid.
            shape, sizes = compute_strided_sizes(
                features[name].shape[1:3], grid.valid_sizes, stride
            )
            if shape not in stage_shapes and (stride == 1 or shape not in explicit_sizes):
                explicit_sizes[shape] = sizes
    return features, dataclasses.replace(ctx, explicit_sizes=tuple(explicit_sizes.items()))

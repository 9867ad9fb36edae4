"""Inference options: test-time augmentation (TTA), sliding windows, tiling and the centre crop."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

from attnseg.errors import require, require_non_negative

_MAX_SCALE = 4
_MIN_TILE_SIZE = 32


@dataclass(frozen=True)
class InferenceOptions:
    """How a model is applied to an image. The fields are those of a config's `eval` section.

    Attributes:
        scales: the resize factors of multi-scale TTA, whose probabilities are averaged.
        flip: whether to average with the prediction for the horizontally flipped image.
        window: the `(height, width)` of a sliding window in pixels; `()` for the whole image.
        overlap: the fraction of a window that overlaps the next one.
        crop: if not 0, evaluation resizes the shorter edge to this many pixels and scores only
            the centre square. `Predictor` does not crop.
        tile: an image of over `2 * tile**2` pixels is split into tiles of at most `tile` x `tile`
            pixels, to bound memory.
    """

    scales: tuple[float, ...] = (1.0,)
    flip: bool = False
    window: tuple[int, ...] = ()
    overlap: float = 1 / 3
    crop: int = 0
    tile: int = 1024

    def __post_init__(self) -> None:
        # The options are a static argument of `jax.jit`, so their fields must be hashable.
        object.__setattr__(self, "scales", _convert_to_tuple(self.scales, 1))
        window = self.window if isinstance(self.window, Iterable) else self.window or ()
        object.__setattr__(self, "window", _convert_to_tuple(window, 2))
        require(
            self.scales and all(isinstance(x, Real) and 0 < x <= _MAX_SCALE for x in self.scales),
            f"scales is {self.scales}; expected one or more numbers in (0, {_MAX_SCALE}].",
        )
        require(self.flip in (False, True), f"flip is {self.flip!r}; expected True or False.")
        require(
            len(self.window) in (0, 2)
            and all(isinstance(size, Integral) and size > 0 for size in self.window),
            f"window is {self.window}; expected a height and a width in pixels, both above 0.",
        )
        require(
            isinstance(self.overlap, Real) and 0 <= self.overlap < 1,
            f"overlap is {self.overlap!r}; expected a fraction in [0, 1).",
        )
        require(
            isinstance(self.crop, Integral) and self.crop >= 0,
            f"crop is {self.crop!r}; expected a size in pixels, or 0 for no crop.",
        )
        require(
            isinstance(self.tile, Integral) and self.tile >= _MIN_TILE_SIZE,
            f"tile is {self.tile!r}; expected a size of at least {_MIN_TILE_SIZE} pixels.",
        )

    @classmethod
    def from_config(cls, eval_config: Mapping[str, Any]) -> Self:
        """Build the options from a config's `eval` section, and validate its `batch_size`.

        Args:
            eval_config: the section. Missing fields take their defaults; others are ignored.

        Returns:
            The options.
        """
        require_non_negative(batch_size=eval_config.get("batch_size", 0))
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: eval_config[name] for name in names if name in eval_config})

    @property
    def view_count(self) -> int:
        """The number of TTA views: each scale, with and without the flip."""
        return len(self.scales) * (1 + self.flip)

    @property
    def is_single_pass(self) -> bool:
        """Whether the model runs once on the image, without TTA or a sliding window."""
        return self.scales == (1,) and not self.flip and not self.window

    @property
    def strides(self) -> tuple[int, ...]:
        """The vertical and horizontal stride of the sliding window, in pixels."""
        return tuple(max(1, round(size * (1 - self.overlap))) for size in self.window)

    def describe(self, is_tiled: bool = False) -> str:
        """Describe the options for `Scores.protocol`. The text is stored, and must not change.

        Args:
            is_tiled: whether any image was large enough to be split into tiles.

        Returns:
            Text such as "whole image, single scale, no flip, scored at original resolution".
        """
        region = f"large images in tiles of up to {self.tile}" if is_tiled else "whole image"
        if self.window:
            window = "sliding {}x{} window at stride {}x{}".format(*self.window, *self.strides)
            region = f"{region}, {window}" if is_tiled else window
        scales = "scales " + " ".join(f"{scale:g}" for scale in self.scales)
        crop = f"scored on a {self.crop}x{self.crop} centre crop"
        clauses = (
            region,
            "single scale" if self.scales == (1,) else scales,
            "with flip" if self.flip else "no flip",
            crop if self.crop else "scored at original resolution",
        )
        return ", ".join(clauses)


def resolve_inference_options(
    stored_eval_config: Mapping[str, Any], **overrides: Any
) -> tuple[InferenceOptions, int]:
    """Merge the `eval` section stored with a model and the caller's arguments.

    Args:
        stored_eval_config: `metadata.config["eval"]` of a run or a bundle.
        **overrides: fields of `InferenceOptions`, and `batch_size`. None keeps the stored value.
            `window` may be one integer for a square, or 0 for no window.

    Returns:
        The options, and the batch size per device (0 for automatic).
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    eval_config = {"batch_size": 0, **stored_eval_config, **overrides}
    options = InferenceOptions.from_config(eval_config)
    require(
        "overlap" not in overrides or options.window,
        "`overlap` has no effect without a sliding window. Set `window`, or remove `overlap`.",
    )
    return options, eval_config["batch_size"]


def _convert_to_tuple(value: Any, scalar_repeat_count: int) -> tuple[Any, ...]:
    is_sequence = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(value) if is_sequence else (value,) * scalar_repeat_count

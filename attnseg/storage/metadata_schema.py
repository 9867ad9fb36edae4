"""Parses run.json and bundle.json, and checks the types of the fields that are read from them."""

import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from attnseg.image_format import MAX_CHANNEL_COUNT

_MAX_DEPTH = 16
# The config fields that can be inferred from a `folder` dataset. A resumed run keeps their values.
AUTO_FIELDS = ("model.scale", "augment.crop", "train.steps", "eval.tile")

_Byte = Annotated[int, Field(ge=0, le=255)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]


class _StrictModel(BaseModel):
    """A JSON object. Older files may lack a field with a default; unlisted fields are unchecked."""

    model_config = ConfigDict(strict=True)


class _DataConfig(_StrictModel):
    name: str
    root: str
    val_split: str
    images: str = ""
    masks: str = ""
    classes: str = ""
    ignore: str = ""
    threshold: int = 0
    unpaired: str = ""
    empty_shapes: str = ""
    splits: str = ""
    val_share: float = 0


class _EvalConfig(_StrictModel):
    scales: list[float] = []
    flip: bool = False
    window: list[_Count] = []
    overlap: float = 0
    crop: _Count = 0
    tile: _Count = 0
    batch_size: _Count = 0


class _ModelConfig(_StrictModel):
    head: str = ""
    scale: float = 1


class _AugmentConfig(_StrictModel):
    crop: list[_Count] = []


class _TrainConfig(_StrictModel):
    steps: _Count = 0


class _Config(_StrictModel):
    data: _DataConfig
    eval: _EvalConfig
    model: _ModelConfig = _ModelConfig()
    augment: _AugmentConfig = _AugmentConfig()
    train: _TrainConfig = _TrainConfig()

    @model_validator(mode="after")
    def require_resolved_fields(self) -> Self:
        """Require the inferred values, which a run on a `folder` dataset needs to resume.

        Returns:
            `self`.
        """
        for field in AUTO_FIELDS if self.data.name == "folder" else ():
            section, name = field.split(".")
            if name not in getattr(self, section).model_fields_set:
                raise ValueError(f"{field} is missing")
        return self


class _ImageFormat(_StrictModel, extra="forbid"):
    channel_count: int
    dtype: str
    intensity_ranges: list[list[float]]


class _ModelArguments(_StrictModel):
    head: str
    backbone: str
    num_classes: int
    image_format: _ImageFormat | None = None


class _MetadataFile(_StrictModel):
    classes: list[str]
    colours: list[list[_Byte]]
    label_map: dict[str, int | None]
    mask_style: Literal["bits", "grey", "palette", "colours"]
    mask_threshold: _Count
    config: _Config
    model: _ModelArguments
    train_digest: str
    train_hashes: list[str]
    made_split: dict[str, Literal["train", "val", "test", "unused"]]
    band_file_count: Annotated[int, Field(ge=1, le=MAX_CHANNEL_COUNT)]
    origin: str = ""


def parse_metadata(text: bytes) -> Any:
    """Parse JSON, and raise `ValueError` for non-finite numbers and for deep nesting.

    Args:
        text: the contents of a metadata file.

    Returns:
        The JSON value, whose fields are not yet checked.
    """
    try:
        fields = json.loads(text)
        _check_json_value(fields, _MAX_DEPTH)
    except RecursionError:
        raise ValueError(f"its nesting depth exceeds {_MAX_DEPTH}") from None
    return fields


def check_metadata_types(fields: dict[str, Any]) -> None:
    """Raise `ValueError`, naming the first field that is missing or has the wrong type.

    Args:
        fields: the contents of a metadata file, in the newest format.
    """
    try:
        _MetadataFile.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise ValueError(f"{field}: {first_error['msg']}") from None


def _check_json_value(value: Any, remaining_depth: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"it contains the non-finite number {value}")
    if isinstance(value, dict | list):
        if not remaining_depth:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_json_value(item, remaining_depth - 1)

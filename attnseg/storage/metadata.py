"""The contents of run.json and bundle.json: what a model is, and how it was trained."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnseg.errors import AttnsegError, get_first_line, require
from attnseg.image_format import ImageFormat
from attnseg.labels import LabelSchema, format_mask_value, parse_mask_value
from attnseg.storage.metadata_schema import check_metadata_types, parse_metadata

JsonObject = dict[str, Any]
# The function at index i converts format version i + 1 to version i + 2.
Migrations = Sequence[Callable[[JsonObject], JsonObject]]


@dataclass(frozen=True)
class Metadata:
    """The description of a stored model.

    Attributes:
        config: the training config, with overrides and automatic fields resolved.
        model: the arguments of `build_model`.
        label_schema: the classes, and their values in mask files.
        train_digest: one hash of all training images and labels.
        train_hashes: the hash of each training image, including those of `model.start_from`.
        generated_split: the split of each image, if attnseg chose the validation images.
        band_file_count: the number of files per image; nnU-Net stores each band separately.
    """

    config: JsonObject
    model: JsonObject
    label_schema: LabelSchema
    train_digest: str = ""
    train_hashes: list[str] = field(default_factory=list)
    generated_split: Mapping[str, str] = field(default_factory=dict)
    band_file_count: int = 1

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the model's outputs."""
        return list(self.label_schema.classes)

    @property
    def image_format(self) -> ImageFormat:
        """The format of the model's input images."""
        return ImageFormat.from_json(self.model.get("image_format"))

    def to_json(self, migrations: Migrations, **extra_fields: object) -> str:
        """Serialize the metadata in the newest format.

        Args:
            migrations: the file type's migrations, which determine its format version.
            **extra_fields: further JSON values to store.

        Returns:
            The text of the file.
        """
        fields = {
            "format_version": _get_newest_version(migrations),
            **extra_fields,
            **serialize_label_schema(self.label_schema),
            "config": self.config,
            "model": self.model,
            "train_digest": self.train_digest,
            "train_hashes": self.train_hashes,
            "made_split": self.generated_split,
            "band_file_count": self.band_file_count,
        }
        return json.dumps(fields, indent=2) + "\n"


def read_metadata_file(path: Path, migrations: Migrations) -> Metadata:
    """Read, migrate and validate a metadata file.

    Args:
        path: a run.json or bundle.json.
        migrations: the migrations of that file type.

    Returns:
        Its contents.
    """
    with translate_parse_errors(path):
        fields = parse_metadata(path.read_bytes())
        version = fields["format_version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"format_version is {version!r}; expected a positive integer")
    newest_version = _get_newest_version(migrations)
    require(
        version <= newest_version,
        f"{path} has format version {version}, and this attnseg reads up to {newest_version}. "
        "Upgrade attnseg.",
    )
    with translate_parse_errors(path):
        for migrate in migrations[version - 1 :]:
            fields = migrate(fields)
        return _deserialize_metadata(fields)


def serialize_label_schema(label_schema: LabelSchema) -> JsonObject:
    """Convert a label schema to the fields that store it.

    Args:
        label_schema: the schema.

    Returns:
        JSON values, by their keys in a metadata file.
    """
    return {
        "classes": list(label_schema.classes),
        "colours": [list(colour) for colour in label_schema.classes.values()],
        "label_map": {
            format_mask_value(value): index for value, index in label_schema.label_map.items()
        },
        "mask_style": label_schema.style,
        "mask_threshold": label_schema.threshold,
    }


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Convert the errors that an edited or truncated JSON file causes to an `AttnsegError`.

    Args:
        path: the file that the `with` block parses, for the message.
    """
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else get_first_line(error)
        raise AttnsegError(
            f"{path} is damaged ({cause.rstrip('.')}). Restore it from a copy."
        ) from None


def migrate_to_image_formats(fields: JsonObject) -> JsonObject:
    """Add `band_file_count` to a format version that supports only 8-bit RGB images.

    `model` is unchanged, since a bundle's checksum covers it and its default is 8-bit RGB.

    Args:
        fields: the file's contents.

    Returns:
        The contents in the next format version.
    """
    return fields | {"band_file_count": 1}


def _get_newest_version(migrations: Migrations) -> int:
    return len(migrations) + 1


def _deserialize_metadata(fields: JsonObject) -> Metadata:
    check_metadata_types(fields)
    label_schema = _deserialize_label_schema(fields)
    if fields["model"]["num_classes"] != len(label_schema.classes):
        raise ValueError("model.num_classes differs from the length of classes")
    ImageFormat.from_json(fields["model"].get("image_format"))  # Raises for invalid values.
    return Metadata(
        config=fields["config"],
        model=fields["model"],
        label_schema=label_schema,
        train_digest=fields["train_digest"],
        train_hashes=fields["train_hashes"],
        generated_split=fields["made_split"],
        band_file_count=fields["band_file_count"],
    )


def _deserialize_label_schema(fields: JsonObject) -> LabelSchema:
    colours = [(red, green, blue) for red, green, blue in fields["colours"]]
    classes = dict(zip(fields["classes"], colours, strict=True))
    label_map = {parse_mask_value(value): index for value, index in fields["label_map"].items()}
    if set(label_map.values()) - {None} != set(range(len(classes))):
        raise ValueError("the values of label_map are not the indices of classes")
    if not all(-(2**31) <= value < 2**31 for value in label_map):
        raise ValueError("label_map has a key outside the range of int32")
    return LabelSchema(classes, label_map, fields["mask_style"], fields["mask_threshold"])

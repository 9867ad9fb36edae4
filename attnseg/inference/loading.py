"""Loads a trained model from a run or a bundle."""

from os import PathLike

import jax

from attnseg.errors import AttnsegError, require
from attnseg.labels import LabelSchema
from attnseg.models.custom_modules import is_custom_reference
from attnseg.models.factory import build_model, get_variable_shapes, reset_ignored_arguments
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.progress import report_phase
from attnseg.storage.artifacts import open_artifact


def load(
    path: str | PathLike[str],
    *,
    checkpoint: str = "latest",
    dtype: str | None = None,
    head: str | type | None = None,
    backbone: str | type | None = None,
) -> tuple[Segmenter, Variables]:
    """Load a model and its variables.

    Loading a run imports the custom classes that it names. A bundle may be untrusted, so loading
    one imports nothing: pass its custom classes as `head` and `backbone`.

    Args:
        path: the directory of a training run, or of a bundle (an exported model).
        checkpoint: "latest", or "best" for a run's checkpoint with the best validation mIoU.
        dtype: a compute dtype that replaces the stored one: "float32", "bfloat16" or "auto".
        head: a class or "module:Class". Ignored unless `path` is a bundle with a custom head.
        backbone: the same, for a bundle with a custom backbone.

    Returns:
        The model, and its variables: a dict of "params" and "batch_stats".
    """
    artifact = open_artifact(path)
    arguments = dict(artifact.read_metadata().model)
    for role, user_class in {"head": head, "backbone": backbone}.items():
        if not artifact.is_trusted and is_custom_reference(arguments[role]):
            require(
                user_class,
                f"{artifact.directory} has the custom {role} {arguments[role]}, and loading a "
                f"bundle does not import code. If you trust that code, pass "
                f"`{role}={arguments[role]}`.",
            )
            arguments[role] = user_class
    if dtype:
        arguments["dtype"] = dtype
    with report_phase("Loading the model"):
        try:
            model = build_model(**reset_ignored_arguments(arguments))
            shapes = get_variable_shapes(model)
        except Exception as error:  # An invalid stored argument can raise any exception.
            raise AttnsegError(
                f"Cannot build the model in {artifact.metadata_file}: {error}"
            ) from error
        variables = artifact.read_variables(checkpoint, shapes)
    # Arrays copied from NumPy are not committed to a device, so JAX runs on the images' device.
    return model, jax.device_put({"batch_stats": {}, **variables})


def load_legend(path: str | PathLike[str]) -> LabelSchema:
    """Load the classes of a trained model.

    Args:
        path: the directory of a run or a bundle.

    Returns:
        The label schema. `.classes` maps each class name to its colour, in the order of the
        logits, and `.values` has each class's value in mask files.
    """
    return open_artifact(path).read_metadata().label_schema

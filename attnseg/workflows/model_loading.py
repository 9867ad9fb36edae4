"""Loads the model of a workflow, and rejects arguments that would have no effect on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from attnseg.errors import require
from attnseg.progress import report_phase
from attnseg.storage.artifacts import Bundle, Run

if TYPE_CHECKING:
    from attnseg.models.segmenter import Segmenter, Variables


def check_custom_classes(
    artifacts: Sequence[Run | Bundle], head: str | type | None, backbone: str | type | None
) -> None:
    """Raise `AttnsegError` if `head` or `backbone` is given but applies to none of `artifacts`.

    Args:
        artifacts: the runs or bundles that the workflow loads.
        head: the class of a custom head, or its "module:Class".
        backbone: the same for a custom backbone.
    """
    for name, value in (("head", head), ("backbone", backbone)):
        require(
            not value or any(_accepts_class(artifact, name, value) for artifact in artifacts),
            f"`{name}` has no effect: it applies only to a bundle with a custom {name}. Remove it.",
        )


def load_model(
    artifact: Run | Bundle,
    checkpoint: str,
    head: str | type | None,
    backbone: str | type | None,
) -> tuple["Segmenter", "Variables"]:
    """Import JAX and load a model, with a status line if that is slow.

    Args:
        artifact: a run or a bundle.
        checkpoint: "latest" or "best".
        head: the class of a bundle's custom head, or its "module:Class".
        backbone: the same for a custom backbone.

    Returns:
        The model and its variables.
    """
    with report_phase("Importing the model libraries"):
        from attnseg.inference.loading import load

    return load(artifact.directory, checkpoint=checkpoint, head=head, backbone=backbone)


def _accepts_class(artifact: Run | Bundle, name: str, value: str | type) -> bool:
    stored_name = artifact.read_metadata().model[name]
    return ":" in stored_name and (not artifact.is_trusted or value == stored_name)

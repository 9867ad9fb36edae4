"""Converts a checkpoint of torchvision or mmsegmentation to a bundle."""

from os import PathLike
from typing import TYPE_CHECKING

from attnseg.errors import require_choice
from attnseg.filesystem import expand_path
from attnseg.progress import report_phase, report_status, show_progress
from attnseg.storage.outputs import check_bundle_output

if TYPE_CHECKING:
    from attnseg.convert.torch_import import ImportedModel

OUTPUT_STRIDES = (8, 16, 32)


def import_checkpoint(
    checkpoint_path: str | PathLike[str],
    output_path: str | PathLike[str],
    *,
    classes: str | PathLike[str] | None = None,
    output_stride: int | None = None,
    progress: bool = True,
) -> "ImportedModel":
    """Convert a PyTorch checkpoint to a bundle, without PyTorch.

    Args:
        checkpoint_path: a .pth or safetensors file.
        output_path: the bundle's directory. It may overwrite only another bundle.
        classes: a class list file, or comma-separated names. The default is the checkpoint's names.
        output_stride: 8, 16 or 32, for a checkpoint that has no config. The default is 8.
        progress: whether to show status lines on standard error.

    Returns:
        The model that was saved.
    """
    bundle_path = expand_path(output_path)
    if output_stride is not None:
        require_choice("`output_stride`", output_stride, OUTPUT_STRIDES)
    check_bundle_output(bundle_path)

    with show_progress(progress):
        with report_phase("Reading the checkpoint"):
            from attnseg.convert.export import export_bundle
            from attnseg.convert.external_model import make_metadata
            from attnseg.convert.torch_import import convert_checkpoint
            from attnseg.data.folder.class_lists import read_class_names
            from attnseg.models.factory import build_model

            class_names = read_class_names(str(classes or ""))
            imported = convert_checkpoint(expand_path(checkpoint_path), output_stride, class_names)
        model = build_model(**imported.model_arguments)
        metadata = make_metadata(
            imported.model_arguments, imported.label_schema, imported.dataset_name
        )
        origin = f"imported from {imported.library}, with unknown training images"
        export_bundle(bundle_path, model, imported.variables, metadata, origin)
        if imported.is_config_assumed:
            report_status(
                "The checkpoint has no config, so the settings of mmsegmentation's published "
                "models with output stride 8 (named *-d8) were assumed."
            )
    return imported

"""Validates a user's dataset before training."""

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from attnseg.config_loader import load_config, normalize_config
from attnseg.errors import require
from attnseg.filesystem import expand_path
from attnseg.image_format import reset_warnings
from attnseg.progress import report_phase, report_status, show_progress
from attnseg.storage.outputs import check_output

if TYPE_CHECKING:
    from attnseg.reports.dataset import DatasetSummary


def check(
    root: str | PathLike[str],
    config: ConfigDict | None = None,
    *,
    sheet: str | PathLike[str] | None = None,
    progress: bool = True,
) -> "DatasetSummary":
    """Read every image and label under `root` as training would, and report the problems.

    Args:
        root: the dataset's root directory.
        config: a config from `load_config`, whose `data` fields say how to read the data. Its
            `data.root` is ignored. The default is the recipe "folder".
        sheet: if given, write an HTML contact sheet with overlays and training crops to this file.
        progress: print progress and the summary to standard error.

    Returns:
        The classes, the splits, and the skipped files of a dataset that has no errors.

    Raises:
        AttnsegError: if the dataset has errors. The message lists them.
    """
    config = load_config("folder") if config is None else normalize_config(config)
    config.data.root = str(expand_path(root).absolute())
    reset_warnings()
    with show_progress(progress):
        summary = inspect_dataset(config, expand_path(sheet) if sheet else None)
        messages = [error["message"] for error in summary.errors]
        require(not messages, "\n  ".join([f"{summary.error_summary}:", *messages]))
        report_status(f"{summary.text}\nNo errors.")
    return summary


def inspect_dataset(config: ConfigDict, sheet: Path | None) -> "DatasetSummary":
    """Scan a dataset, and return its errors instead of raising them.

    Args:
        config: a complete config, with `data.root` set.
        sheet: the HTML file to write, or None. Nothing is written if the root does not exist.

    Returns:
        The summary of the scan.
    """
    if sheet:
        check_output(sheet, "`sheet`", "html")

    # These are slow to import, so they follow the argument checks.
    from attnseg.data.folder.scan import scan_dataset
    from attnseg.data.folder.types import DataSettings
    from attnseg.data.transforms import Augmentation
    from attnseg.reports.dataset import summarize_scan, write_contact_sheet
    from attnseg.training.auto_config import resolve_auto_fields

    scan = scan_dataset(config.data.root, DataSettings.from_config(config.data))
    if sheet and scan.root.exists():
        augmentation = None
        if scan.mean_run_lengths and "train" in scan.splits:
            augmentation = Augmentation.from_config(resolve_auto_fields(config, scan))
        with report_phase("Drawing the contact sheet"):
            write_contact_sheet(sheet, scan, augmentation)
    return summarize_scan(scan)

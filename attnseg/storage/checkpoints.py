"""A run's latest and best checkpoints, in separate directories so that neither evicts the other.

Orbax is always called from a worker thread. It replaces the calling thread's asyncio event loop,
which a notebook is using, and a `KeyboardInterrupt` inside it could abandon a save half-way.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Sharding

from attnseg.errors import AttnsegError, get_first_line, require
from attnseg.filesystem import write_file_atomically
from attnseg.runtime.distributed import is_main_process
from attnseg.runtime.memory import is_oom_error

if TYPE_CHECKING:
    from attnseg.storage.artifacts import Run

_ITEM_NAMES = ("variables", "optimizer")  # These are directory names in stored checkpoints.
_MANIFEST_NAME = "sha256.json"  # In each item's directory: the SHA-256 of every other file.


class CheckpointWriter:
    """Saves asynchronously, and deletes a checkpoint only when its successor is complete.

    Use it as a context manager, which waits for the last save on exit.
    """

    def __init__(self, run: "Run", val_digest: str = "") -> None:
        """Open the checkpoint directories, and delete incomplete checkpoints.

        Args:
            run: the run to write to.
            val_digest: the hash of the validation data on which the best checkpoint is chosen.
        """
        self._run = run
        self._val_digest = val_digest
        self._executor = ThreadPoolExecutor(1)
        self._latest_manager = self._call_orbax(lambda: _open_manager(run, "latest"))
        self._best_manager = self._call_orbax(lambda: _open_best_manager(run, self._rank_metrics))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        try:
            # After an error, the other processes might never finish a collective save.
            if not exception_type or jax.process_count() == 1:
                self._call_orbax(self._latest_manager.close)
                self._call_orbax(self._best_manager.close)
        finally:
            self._executor.shutdown(wait=False)

    def wait_until_saved(self) -> None:
        """Block until the latest checkpoint is complete on disk."""
        self._call_orbax(self._latest_manager.wait_until_finished)

    def save_latest(self, step: int, variables: Any, optimizer_state: Any) -> None:
        """Copy the training state to the host, and write it in the background.

        Args:
            step: the number of completed training steps.
            variables: the model's variables.
            optimizer_state: the optax state.
        """
        items = _make_save_arguments(variables=variables, optimizer=optimizer_state)
        self._call_orbax(lambda: self._latest_manager.save(step, args=items))

    def save_if_best(self, step: int, variables: Any, miou: float) -> None:
        """Replace the best checkpoint if `miou` exceeds its score, and wait for the write.

        Args:
            step: the number of completed training steps.
            variables: the model's variables.
            miou: their validation mIoU, in percent.
        """
        manager = self._best_manager
        metrics = {"miou": miou, "val_digest": self._val_digest}

        def compare_and_save() -> None:
            best_step = manager.best_step()
            if best_step is None or miou > self._rank_metrics(manager.metrics(best_step)):
                manager.save(step, args=_make_save_arguments(variables=variables), metrics=metrics)
                manager.wait_until_finished()

        self._call_orbax(compare_and_save)

    def _rank_metrics(self, metrics: dict[str, Any]) -> float:
        """Rank by mIoU. A score on outdated validation data ranks below any current score."""
        is_current = metrics.get("val_digest", self._val_digest) == self._val_digest
        return metrics["miou"] if is_current else -1.0

    def _call_orbax(self, function: Callable[[], Any]) -> Any:
        return self._executor.submit(_translate_write_error, self._run, function).result()


def restore_checkpoint_item(
    run: "Run", checkpoint: str, item: str, shapes: Any, sharding: Sharding | None = None
) -> Any:
    """Verify and read one item of a checkpoint, whichever devices it was saved from.

    Args:
        run: the run to read.
        checkpoint: "latest" or "best".
        item: "variables" or "optimizer".
        shapes: a tree of arrays or `jax.ShapeDtypeStruct`, or None for the stored structure.
        sharding: the sharding of the result, or None for NumPy arrays.

    Returns:
        A tree of arrays with the structure of `shapes`.
    """
    step = run.get_step(checkpoint)
    require(step, f"{run.directory} has no {checkpoint} checkpoint yet. Resume its training.")
    item_directory = run.get_checkpoint_directory(checkpoint) / str(step) / item
    try:
        _verify_checksums(item_directory)
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(_read_item, item_directory, shapes, sharding).result()
    except Exception as error:  # Orbax raises plain `Exception` instances too.
        if is_oom_error(error):
            raise
        if run.get_step(checkpoint) > step:  # A training process has just replaced it.
            return restore_checkpoint_item(run, checkpoint, item, shapes, sharding)
        if isinstance(error, AttnsegError):
            raise
        raise AttnsegError(
            f"The checkpoint {item_directory} is damaged or unreadable, or the model's code has "
            f"changed ({_describe_cause(error)}). Revert the code, or restore the checkpoint "
            "from a copy."
        ) from None


def check_checkpoint_writable(run: "Run", variables: Any, optimizer_state: Any) -> None:
    """Write and delete a temporary checkpoint, and check the disk space that training will need.

    Args:
        run: the run to write to.
        variables: the model's variables.
        optimizer_state: the optax state.
    """

    def delete_temporary_checkpoint() -> None:
        if is_main_process():
            shutil.rmtree(run.get_checkpoint_directory("trial"), ignore_errors=True)

    def save_temporary_checkpoint() -> None:
        items = _make_save_arguments(variables=variables, optimizer=optimizer_state)
        with _open_manager(run, "trial") as manager:
            manager.save(0, args=items, force=True)

    delete_temporary_checkpoint()  # A killed process may have left one.
    try:
        with ThreadPoolExecutor(1) as executor:
            executor.submit(_translate_write_error, run, save_temporary_checkpoint).result()
    finally:
        delete_temporary_checkpoint()
    # Two latest checkpoints exist while one replaces the other.
    new_latest_count = 1 if run.get_step() else 2
    required_bytes = new_latest_count * _count_bytes((variables, optimizer_state))
    if not run.get_step("best"):
        required_bytes += _count_bytes(variables)
    free_bytes = shutil.disk_usage(run.directory).free
    require(
        free_bytes > required_bytes,
        f"The checkpoints in {run.directory} will need {required_bytes / 2**20:,.0f} MiB, and "
        f"{free_bytes / 2**20:,.0f} MiB are free. Free some space, or choose another `workdir`.",
    )


class _ChecksumHandler(ocp.StandardCheckpointHandler):
    def finalize(self, directory: Any) -> None:
        """Write the manifest. Process 0 calls this after all writes, before the atomic rename.

        Args:
            directory: the item's temporary directory.
        """
        super().finalize(directory)
        _write_checksums(Path(directory))


def _read_item(item_directory: Path, shapes: Any, sharding: Sharding | None) -> Any:
    def make_target(leaf: Any) -> Any:
        if sharding is None:
            return np.empty(leaf.shape, leaf.dtype)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    handler = ocp.StandardCheckpointHandler()
    with ocp.Checkpointer(handler) as reader:
        if shapes is None:
            shapes = handler.metadata(item_directory).tree
        targets = jax.tree.map(make_target, shapes)
        return reader.restore(item_directory, args=ocp.args.StandardRestore(targets))


def _open_manager(run: "Run", checkpoint: str, **extra_options: Any) -> Any:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, cleanup_tmp_directories=True, **extra_options
    )
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for name in _ITEM_NAMES:
        registry.add(name, ocp.args.StandardSave, _ChecksumHandler())
    return ocp.CheckpointManager(
        run.get_checkpoint_directory(checkpoint), options=options, handler_registry=registry
    )


def _open_best_manager(run: "Run", rank_metrics: Callable[[Any], float]) -> Any:
    with suppress(ValueError):  # The stored score is not valid JSON.
        manager = _open_manager(run, "best", best_fn=rank_metrics)
        if manager.best_step() or not run.get_step("best"):
            return manager
    raise AttnsegError(
        f"The score of the checkpoint in {run.get_checkpoint_directory('best')} is damaged. Move "
        "that directory away, and run training again to resume."
    )


def _make_save_arguments(**items: Any) -> Any:
    return ocp.args.Composite(**{name: ocp.args.StandardSave(tree) for name, tree in items.items()})


def _count_bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _translate_write_error(run: "Run", write: Callable[[], Any]) -> Any:
    """Call `write`, and convert any failure to an `AttnsegError` that names the run."""
    try:
        return write()
    except AttnsegError:
        raise
    except Exception as error:
        raise AttnsegError(
            f"Cannot write a checkpoint in {run.directory} ({_describe_cause(error)}). Check the "
            "free disk space. Earlier checkpoints are kept: run training again to resume."
        ) from None


def _describe_cause(error: Exception) -> str:
    """Return the text of the errno, if any, which tensorstore puts deep inside a long message."""
    match = re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))
    return os.strerror(int(match[1])) if match else get_first_line(error)


def _write_checksums(directory: Path) -> None:
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    checksums = {path.relative_to(directory).as_posix(): _hash_file(path) for path in paths}
    write_file_atomically(directory / _MANIFEST_NAME, json.dumps(checksums, indent=2), durable=True)


def _verify_checksums(item_directory: Path) -> None:
    """Verify the item to be read and, so that damage is reported early, the optimizer state."""
    if damaged_path := _find_damaged_file(item_directory):
        raise AttnsegError(
            f"The checkpoint {item_directory} is damaged: "
            f"{damaged_path.relative_to(item_directory)} fails its checksum. "
            "Restore it from a copy."
        )
    optimizer_directory = item_directory.with_name("optimizer")
    if item_directory != optimizer_directory and _find_damaged_file(optimizer_directory):
        raise AttnsegError(
            f"The checkpoint {optimizer_directory} is damaged: it fails its checksum. Restore it "
            "from a copy. The weights are intact: to use them without resuming, delete "
            "that directory."
        )


def _find_damaged_file(directory: Path) -> Path | None:
    """Return a file that is missing or fails its checksum. Without a manifest, return None."""
    manifest_path = directory / _MANIFEST_NAME
    try:
        checksums = dict(json.loads(manifest_path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return manifest_path
    for name, expected_checksum in checksums.items():
        path = directory / name
        if not path.is_file() or _hash_file(path) != expected_checksum:
            return path
    return None


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

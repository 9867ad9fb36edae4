"""Collective operations for multi-process runs. They also work in a single process."""

import pickle
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Sharding

from attnseg.errors import require

Value = TypeVar("Value")


def is_main_process() -> bool:
    """Test whether this is the process that writes files and logs.

    Returns:
        True in process 0.
    """
    return jax.process_index() == 0


def get_process_slice() -> slice:
    """Get this process's shard of any sequence that is divided among the processes.

    Returns:
        The slice `[process_index::process_count]`.
    """
    return slice(jax.process_index(), None, jax.process_count())


def all_gather_objects(value: Value) -> list[Value]:
    """Gather one Python object from every process. All processes must call this.

    Args:
        value: this process's object, which must be picklable.

    Returns:
        The objects in the order of the process indices.
    """
    if jax.process_count() == 1:
        return [value]
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    lengths = process_allgather(np.int32(len(data)))
    padded_length = 2 ** int(lengths.max()).bit_length()  # Each new length needs a compilation.
    rows = process_allgather(np.pad(data, (0, padded_length - len(data))))
    return [pickle.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]


def require_equal_across_processes(**values: object) -> None:
    """Raise `AttnsegError` unless all processes pass equal values. All processes must call this.

    Args:
        **values: picklable values, by the name to use in the error message.
    """
    gathered = all_gather_objects(values)
    for name in values:
        mismatched_indices = [
            index
            for index, process_values in enumerate(gathered)
            if process_values[name] != gathered[0][name]
        ]
        require(
            not mismatched_indices,
            f"Processes {mismatched_indices} differ from process 0 in their "
            f"{name.replace('_', ' ')}. Give every process the same config, data and `workdir`, or "
            "set JAX_NUM_PROCESSES=1 for independent runs.",
        )


def put_on_devices(tree: Any, sharding: Sharding) -> Any:
    """Transfer host arrays to the devices, as global arrays that span all processes.

    Args:
        tree: a pytree with this process's shard of each array, or the entire array if replicated.
        sharding: the sharding of the global arrays.

    Returns:
        A pytree of `jax.Array`s.
    """
    if jax.process_count() == 1:
        return jax.device_put(tree, sharding)
    return jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x)), tree
    )

"""Caches the results of slow scan stages as checksummed JSON Lines files.

A key is a hash of a stage's inputs, and an entry contains only JSON values. So no entry depends on
a Python identifier, and deleting the cache changes no result.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from attnseg.data.files import compute_short_hash
from attnseg.filesystem import get_cache_directory, write_file_atomically


def read_cache_entry(key: str) -> Iterator[Any]:
    """Read the rows that `write_cache_entry` stored.

    Args:
        key: the entry's key.

    Yields:
        Each row, or nothing if the entry is missing or corrupt.
    """
    try:
        checksum, _, content = _get_entry_path(key).read_bytes().partition(b"\n")
    except OSError:
        return
    if checksum == compute_short_hash(content).encode():
        yield from map(json.loads, content.splitlines())


def write_cache_entry(key: str, rows: Iterable[Any]) -> None:
    """Store rows atomically.

    Args:
        key: a hash of everything that determines `rows`, including a version of their layout.
        rows: JSON-serializable values.
    """
    content = "\n".join(map(json.dumps, rows))
    checksum = compute_short_hash(content.encode())
    write_file_atomically(_get_entry_path(key), f"{checksum}\n{content}")


def _get_entry_path(key: str) -> Path:
    return get_cache_directory("checked") / f"{key}.jsonl"

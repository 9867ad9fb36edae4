"""Writes and runs StableHLO files in the serialization format of `jax.export`."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import mlir

# Pinned to the version written by jax 0.10.2, the minimum in requirements.txt. JAX's default
# version is only guaranteed to be readable by its releases of the last four weeks.
_STABLEHLO_VERSION = "1.15.0"
_TRACEBACK_LIMIT_OPTION = "jax_traceback_in_locations_limit"


def write_stablehlo(
    path: Path,
    forward: Callable[[jax.Array], jax.Array],
    image_spec: jax.ShapeDtypeStruct,
    properties: dict[str, Any],
) -> None:
    """Lower `forward` for the CPU and CUDA, and serialize it.

    Args:
        path: the output file.
        forward: maps images `[N, H, W, C]` to logits `[N, H, W, K]`.
        image_spec: the shape and dtype of the images. N may be symbolic.
        properties: JSON values, stored in `fun_name`, the format's only free-text field.
    """
    with _omit_source_locations():
        exported = jax.export.export(jax.jit(forward), platforms=("cpu", "cuda"))(image_spec)
    module = mlir.serialize_portable_artifact(exported.mlir_module(), _STABLEHLO_VERSION)
    exported = dataclasses.replace(
        exported, fun_name=json.dumps(properties), mlir_module_serialized=module
    )
    path.write_bytes(exported.serialize())


def run_stablehlo(path: Path, images: np.ndarray) -> np.ndarray:
    """Deserialize an exported model and call it.

    Args:
        path: a file from `write_stablehlo`.
        images: `[N, H, W, C]`, with the exported size and dtype.

    Returns:
        The logits `[N, H, W, K]`.
    """
    return np.asarray(jax.export.deserialize(bytearray(path.read_bytes())).call(images))


@contextmanager
def _omit_source_locations() -> Iterator[None]:
    """Keep the paths of this machine's source files out of the lowered module.

    JAX has no public thread-local context for this option, so it is set and then restored.
    """
    previous_limit = jax.config.values[_TRACEBACK_LIMIT_OPTION]
    jax.config.update(_TRACEBACK_LIMIT_OPTION, 0)
    try:
        yield
    finally:
        jax.config.update(_TRACEBACK_LIMIT_OPTION, previous_limit)

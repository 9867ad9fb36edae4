"""Reads PyTorch checkpoints without PyTorch, and without running any code that they reference."""

import io
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from attnseg.errors import AttnsegError, require

_STORAGE_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}
# The keys under which training scripts commonly save a state dict, in order of preference.
STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network")
_LEGACY_HEADER_PICKLE_COUNT = 3


@dataclass
class _Storage:
    dtype: np.dtype
    data: bytes = b""


@dataclass
class LazyTensor:
    """A view of a storage whose bytes follow the pickle. `np.asarray` copies it to an array."""

    storage: _Storage
    offset: int  # In elements, as are `strides`.
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        storage = self.storage
        item_size = storage.dtype.itemsize
        byte_strides = [item_size * stride for stride in self.strides]
        # This constructor raises an error for a view that exceeds its buffer.
        view: np.ndarray = np.ndarray(
            self.shape, storage.dtype, storage.data, item_size * self.offset, byte_strides
        )
        return np.array(view, dtype)


class _Placeholder(dict):
    """A no-op replacement for every class or function that tensors do not need."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _ignore_call(self, *_: Any, **__: Any) -> "_Placeholder":
        return self

    __call__ = _ignore_call
    __setstate__ = _ignore_call
    append = _ignore_call
    extend = _ignore_call
    add = _ignore_call
    __hash__ = object.__hash__  # type: ignore[assignment]


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        """Resolve a global in the pickle without importing it.

        Args:
            module: the global's module.
            name: its name.

        Returns:
            A constructor of dicts or tensors, a storage's dtype, or a placeholder class.
        """
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: LazyTensor(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in _STORAGE_DTYPES:
            return np.dtype(_STORAGE_DTYPES[name])
        return type("Placeholder", (_Placeholder,), {})

    def persistent_load(self, reference: Any) -> _Storage:
        """Resolve a reference to a storage.

        Args:
            reference: PyTorch's persistent id, which contains the dtype and the storage's key.

        Returns:
            The storage, whose bytes are read later.
        """
        _, dtype, key, *_ = reference
        return self.storages.setdefault(key, _Storage(dtype))


def read_torch_checkpoint(path: Path) -> Any:
    """Read a file that `torch.save` wrote, in the zip or the legacy format, or a safetensors file.

    Args:
        path: the file.

    Returns:
        The saved object, in which each tensor is a `LazyTensor` or a NumPy array.
    """
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                return safetensors.numpy.load_file(path)
            is_zip = file.peek(2)[:2] == b"PK"
            return _read_zip_format(file) if is_zip else _read_legacy_format(file)
        except Exception as error:  # A corrupt pickle can raise any exception.
            raise AttnsegError(
                f"{path} is not a valid PyTorch checkpoint ({error!r}). Download it again."
            ) from None


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Read a checkpoint that is a state dict, or contains one under a key in `STATE_DICT_KEYS`.

    Args:
        path: the file.

    Returns:
        float32 arrays, by name, without the prefix "module." that `DataParallel` adds.
    """
    content = read_torch_checkpoint(path)
    require(isinstance(content, dict) and content, f"{path} contains no state dict.")
    candidates = (content.get(key) for key in STATE_DICT_KEYS)
    state_dict = next((value for value in candidates if isinstance(value, dict)), content)
    tensors = {}
    for name, value in state_dict.items():
        require(
            isinstance(value, LazyTensor | np.ndarray),
            f"{name} in {path} is not a tensor. Save model.state_dict() instead.",
        )
        try:
            tensors[str(name).removeprefix("module.")] = np.asarray(value, np.float32)
        except (ValueError, TypeError, AttributeError, MemoryError):
            raise AttnsegError(f"{name} in {path} is corrupt. Download it again.") from None
    return tensors


def _read_zip_format(file: IO[bytes]) -> Any:
    with zipfile.ZipFile(file) as archive:
        (pickle_name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        unpickler = _TensorUnpickler(io.BytesIO(archive.read(pickle_name)))
        content = unpickler.load()
        for key, storage in unpickler.storages.items():
            storage.data = archive.read(f"{pickle_name.removesuffix('.pkl')}/{key}")
    return content


def _read_legacy_format(file: IO[bytes]) -> Any:
    """Read the header pickles, the content, the storage keys, and each length-prefixed storage."""
    for _ in range(_LEGACY_HEADER_PICKLE_COUNT):
        _TensorUnpickler(file).load()
    unpickler = _TensorUnpickler(file)
    content = unpickler.load()
    for key in _TensorUnpickler(file).load():
        storage = unpickler.storages[key]
        length_prefix = file.read(8)
        byte_count = int.from_bytes(length_prefix, "little") * storage.dtype.itemsize
        storage.data = file.read(byte_count)
        if len(length_prefix) < 8 or len(storage.data) < byte_count:
            raise EOFError("the file is truncated")
    return content

"""The size limits of image files, and the errors that name a file that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from attnseg.errors import AttnsegError

MAX_PIXELS = 160_000_000
MAX_DECODED_BYTES = 2_000_000_000
_TILING_HINT = "Split it into tiles"
# The arguments of an `UnreadableFileError`.
TOO_MANY_PIXELS = (f"it has over {MAX_PIXELS:,} pixels, which is the limit", _TILING_HINT)


class UnreadableFileError(Exception):
    """An unsupported file. `args` are the cause and a hint, for `translate_read_errors`."""


@contextmanager
def translate_read_errors(path: Path | str) -> Iterator[None]:
    """Convert any I/O or decoding error in the `with` block to an `AttnsegError`.

    Args:
        path: the file that is being read, for the message.

    Yields:
        None.
    """
    try:
        yield
    except (AttnsegError, MemoryError):
        raise
    except Exception as error:  # Decoders have no common exception type.
        cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        hint = "Replace it with a valid copy"
        if isinstance(error, UnreadableFileError):
            cause, hint = error.args
        raise AttnsegError(f"Cannot read {path} ({cause}). {hint}.") from None


def check_image_size(pixel_count: int, byte_count: int = 0) -> None:
    """Raise `UnreadableFileError` if an image exceeds `MAX_PIXELS` or `MAX_DECODED_BYTES`.

    Args:
        pixel_count: its height times its width.
        byte_count: its decoded size in bytes, or 0 if that is unknown.
    """
    if pixel_count > MAX_PIXELS:
        raise UnreadableFileError(*TOO_MANY_PIXELS)
    if byte_count > MAX_DECODED_BYTES:
        raise UnreadableFileError(
            f"it decodes to {byte_count:,} bytes, and the limit is {MAX_DECODED_BYTES:,}",
            _TILING_HINT,
        )

"""Decodes run-length encoded (RLE) masks. Each function raises ValueError for a corrupt one."""

import math

import numpy as np


def check_run_lengths(lengths: list[int], pixel_count: int) -> None:
    """Require that the runs fill the mask. pycocotools decodes a short RLE without an error.

    Args:
        lengths: the run lengths.
        pixel_count: the mask's height times its width.
    """
    if min(lengths, default=0) < 0:
        raise ValueError(f"its RLE has the negative run length {min(lengths)}")
    if sum(lengths) != pixel_count:
        raise ValueError(f"its RLE has {sum(lengths):,} pixels; expected {pixel_count:,}")


def decode_coco_counts(text: bytes) -> list[int]:
    """Decode COCO's compressed run lengths.

    Each character holds 5 bits of a signed number, least significant first, and a continuation bit.
    From the fourth on, a number is the difference from the run length two before it.

    Args:
        text: the ASCII `counts` string.

    Returns:
        The lengths of alternating background and foreground runs, in column-major order.
    """
    lengths: list[int] = []
    number = 0
    shift = 0
    for character in text:
        code = character - 48
        if code >> 6 or shift > 60:
            raise ValueError("its RLE is not a COCO string")
        number |= (code & 31) << shift
        shift += 5
        if code < 32:
            number -= (code >> 4) << shift
            lengths.append(number + lengths[-2] if len(lengths) > 2 else number)
            number = 0
            shift = 0
    return lengths


def decode_label_studio_alpha(encoded: bytes, size: tuple[int, int]) -> np.ndarray:
    """Decode the alpha channel of a Label Studio brush.

    Args:
        encoded: the bit stream of the run-length encoded RGBA bytes.
        size: the image's height and width.

    Returns:
        uint8 `[H, W]` opacity.
    """
    bit_offset = 0

    def read_bits(count: int) -> int:
        nonlocal bit_offset
        start = bit_offset
        bit_offset += count
        if bit_offset > 8 * len(encoded):
            raise ValueError("its RLE is truncated")
        word = int.from_bytes(encoded[start // 8 : (bit_offset + 7) // 8])
        return (word >> (-bit_offset % 8)) & ((1 << count) - 1)

    byte_count = 4 * math.prod(size)
    if (stored_count := read_bits(32)) != byte_count:
        raise ValueError(f"its RLE has {stored_count // 4:,} pixels; expected {byte_count // 4:,}")
    value_bits = read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    values = []
    run_ends = [0]
    while run_ends[-1] < byte_count:
        is_repeated = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        for run_length in [length] if is_repeated else [1] * length:
            values.append(read_bits(value_bits) & 255)
            run_ends.append(run_ends[-1] + run_length)
    alpha_counts = np.diff(np.minimum(run_ends, byte_count) // 4)
    return np.array(values, np.uint8).repeat(alpha_counts).reshape(size)

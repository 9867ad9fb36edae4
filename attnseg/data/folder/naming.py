"""Infers a file's role, split and pairing keys from the words in its path.

A file's role is "image", "mask" or "auxiliary". Auxiliary files are the other outputs of annotation
tools, such as instance masks and overlays. A role word, such as "img" or "gt", denotes a role, and
a split word, such as "train" or "valid", denotes a split.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from attnseg.data.files import normalize_name

# Words that may accompany a split's name without changing its meaning, as in `test_set`.
_GENERIC_WORDS = (
    r"sets?|data(set)?|list|ids?|split|files?|names?|cases?|samples?|ann(ot(ations?)?)?"
    r"|images?|imgs?|masks?|labels?|gt"
)
_SPLIT_WORDS = {
    "train": r"train(ing)?(val)?|trn|entrenamiento|entra[iî]nement|trein(o|amento)|训练集?",
    "val": r"val(id(ation|ate|ating)?)?|dev|eval(uation)?|validaci[oó]n|validierung|验证集?",
    "test": r"test(ing|s|a|b|e)?|tst|h[eo]ldout|unseen|pruebas?|测试集?",
}
_SPLIT_PATTERNS = {
    split: re.compile(rf"({_GENERIC_WORDS})?({words})({_GENERIC_WORDS})?")
    for split, words in _SPLIT_WORDS.items()
}
# Matches nnU-Net's `imagesTs`, and names such as `DUTS-TE`.
_SPLIT_ABBREVIATION = re.compile(
    r"(?i:^(?:images|labels|masks)_?(tr|ts)$)|[-_](TR|TE|VD)\d?(?:$|[-_])"
)
_ABBREVIATED_SPLITS = {"tr": "train", "vd": "val", "te": "test", "ts": "test"}
_AMBIGUOUS_SPLIT_WORD = re.compile(
    r"external|benchmark|blind|reserved?|hidden|challenge|ood|excluded?"
)
_IMAGE_WORD = re.compile(r"(jpeg)?(image|img|photo|picture|frame|input|original)s?|rgb|raw|sat")
_MASK_WORD = re.compile(
    r"(mask|label|target|trimap|ann|anno|annot|annotation|gt|seg|segmentation|truth|groundtruth)s?"
    r"|segmentationclass(png|aug)?|manual"
)
_MASK_ABBREVIATION = re.compile(r"l|m|lab|ground")  # CamVid's masks end in `_L`.
_AUXILIARY_WORD = re.compile(
    r"segmentationobject.*|.*visuali[sz]ations?|viz|predicted"
    r"|(instance|overlay|preview|prediction|superpixel)s?"
)


class PairingKeys(NamedTuple):
    """Normalizations of a file's stem, from strict to loose, with examples of matching stems."""

    stem: str  # `A` and `a`.
    without_suffix: str  # `a` and `a_mask`.
    without_mask_words: tuple[str, ...]  # `a` and `mask-a`.
    without_role_words: tuple[str, ...]  # `image_a` and `mask_a`.
    without_split_words: tuple[str, ...]  # `a_training` and `a_manual`.
    words: tuple[str, ...]  # `a_leftImg8bit` and `a_gtFine`, after removing common suffixes.


@lru_cache(maxsize=2**16)
def tokenize_name(name: str) -> tuple[str, ...]:
    """Tokenize a name at case changes, digits and punctuation.

    Args:
        name: a file, directory or column name, such as "MaskSet2".

    Returns:
        The lower-case words, such as ("mask", "set", "2").
    """
    boundary = r"(?<=[a-z])(?=[A-Z])|(?<=train|valid)(?=annot)|(?<=val|est)(?=annot)"
    words = " ".join(re.findall(r"[^\W\d_]+|\d+", normalize_name(re.sub(boundary, " ", name))))
    return tuple(re.sub(r"\b(h[eo]ld) (out)\b", r"\1\2", words).split())


def join_words(name: str) -> str:
    """Remove the case and punctuation of a name.

    Args:
        name: a name such as "Class Name" or "class_name".

    Returns:
        Its concatenated words, such as "classname".
    """
    return "".join(tokenize_name(name))


@lru_cache(maxsize=2**16)
def get_name_split(name: str) -> str:
    """Infer a split from the words of one name.

    Args:
        name: a file stem, directory name or table cell.

    Returns:
        "train", "val" or "test", or "" if there is no unambiguous split word. "train_val" counts as
        "train", and "val_test" as "test".
    """
    if match := _SPLIT_ABBREVIATION.search(name):
        return _ABBREVIATED_SPLITS[(match[1] or match[2]).lower()]
    splits = set(map(_get_word_split, tokenize_name(name))) - {""}
    if splits in ({"train", "val"}, {"val", "test"}):
        return (splits - {"val"}).pop()
    return splits.pop() if len(splits) == 1 else ""


@lru_cache(maxsize=2**16)
def is_split_name(name: str) -> bool:
    """Test whether a name consists only of a split word, generic words and numbers.

    Args:
        name: a file stem, directory name or table cell.

    Returns:
        True for "val" and "test_set_2017", and False for "test_tube".
    """
    return bool(get_name_split(name)) and all(
        _get_word_split(word) or word.isdigit() or re.fullmatch(f"{_GENERIC_WORDS}|[ab]", word)
        for word in tokenize_name(name)
    )


def is_ambiguous_split_name(name: str) -> bool:
    """Test whether a name suggests held-out images, without identifying their split.

    Args:
        name: a file stem or directory name.

    Returns:
        True if it has a word such as "external" or "blind".
    """
    return any(map(_AMBIGUOUS_SPLIT_WORD.fullmatch, tokenize_name(name)))


def get_path_split(names: Iterable[str], splits_by_name: Mapping[str, str]) -> str:
    """Infer a split from the components of a path.

    The innermost split word applies, except that no path below `test/` or `val/` is in "train".

    Args:
        names: the path's components, outermost first.
        splits_by_name: `DataSettings.splits_by_name`, which takes precedence over the split words.

    Returns:
        "train", "val" or "test", or "" if no component has a split.
    """
    split = ""
    is_held_out = False
    for name in names:
        configured_split = splits_by_name.get(normalize_name(name), "")
        name_split = configured_split or get_name_split(name)
        is_exact = bool(configured_split) or is_split_name(name)
        if name_split == "train" and (is_held_out or (split and not is_exact)):
            continue
        split = name_split or split
        is_held_out |= name_split != "train" and is_exact
    return split


def get_directory_role(name: str) -> str:
    """Infer what a directory contains from its name.

    Args:
        name: the directory's name.

    Returns:
        "image", "mask" or "auxiliary", or "" if the name has no role word.
    """
    words = tokenize_name(name)
    if any(map(_AUXILIARY_WORD.fullmatch, ("".join(words), *words[-1:]))):
        return "auxiliary"
    if any(map(_MASK_WORD.fullmatch, words)):
        return "mask"
    return "image" if any(map(_IMAGE_WORD.fullmatch, words)) else ""


def get_file_role(stem: str) -> str:
    """Infer the role of a file in a directory that contains both images and masks.

    Args:
        stem: the file's name without its suffix.

    Returns:
        "image", "mask" or "auxiliary".
    """
    words = tokenize_name(stem)
    if len(words) > 1 and _AUXILIARY_WORD.fullmatch(words[-1]):
        return "auxiliary"
    text_words = [word for word in words if not word.isdigit()] or [""]
    # Roboflow, whose names contain `.rf.`, marks masks only with a suffix.
    has_mask_prefix = _MASK_WORD.fullmatch(text_words[0]) and "rf" not in text_words
    return "mask" if has_mask_prefix or _MASK_WORD.fullmatch(text_words[-1]) else "image"


def get_subset_words(directory_names: Iterable[str]) -> tuple[str, ...]:
    """Extract the words that identify a subset of the data, such as a site or a case.

    Args:
        directory_names: path components, such as ("train", "site_2", "masks").

    Returns:
        The words that are neither role words nor split words, such as ("site", "2").
    """
    words = (word for name in directory_names for word in tokenize_name(name))
    return tuple(word for word in words if not _get_word_split(word) and not _is_role_word(word))


def make_pairing_keys(stem: str) -> PairingKeys:
    """Compute the keys by which an image is matched to its mask.

    Args:
        stem: the file's name without its suffix.

    Returns:
        The keys, from strict to loose.
    """
    words = tokenize_name(stem)
    without_mask_words = tuple(word for word in words if not _MASK_WORD.fullmatch(word))
    without_role_words = tuple(
        word for word in without_mask_words if not _IMAGE_WORD.fullmatch(word)
    )
    without_split_words = tuple(
        word
        for word in without_role_words
        if not _get_word_split(word) and not _MASK_ABBREVIATION.fullmatch(word)
    )
    return PairingKeys(
        normalize_name(stem),
        re.sub(r"[ ._-](mask|label|gt|seg|l|m|jpe?g|png)$", "", normalize_name(stem)),
        without_mask_words,
        without_role_words,
        without_split_words,
        words,
    )


@lru_cache(maxsize=2**16)
def _get_word_split(word: str) -> str:
    splits = (split for split, pattern in _SPLIT_PATTERNS.items() if pattern.fullmatch(word))
    return next(splits, "")


def _is_role_word(word: str) -> bool:
    return bool(_IMAGE_WORD.fullmatch(word) or _MASK_WORD.fullmatch(word))

"""Matches images by name to mask files, and to the references in annotations and split lists."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from attnseg.data.files import IMAGE_SUFFIXES, normalize_name
from attnseg.data.folder import naming

_INDEXED_DEPTH = 4  # The maximum number of parent directories compared with a reference.


class Pairing(NamedTuple):
    """The result of `pair_files`."""

    pairs: list[tuple[Path, Path]]  # (image, mask).
    collisions: list[list[Path]]  # Several images for one mask, or several masks for one image.
    unpaired_images: list[Path]
    unpaired_masks: list[Path]


class _ParsedPath(NamedTuple):
    path: Path
    split: str
    subset_words: tuple[str, ...]  # From `naming.get_subset_words`.
    keys: naming.PairingKeys


_ScopeKey = Callable[[_ParsedPath], Hashable]  # Only files with equal results can be paired.


class ImageIndex:
    """Resolves the image names and paths that occur in annotation files and split lists.

    Attributes:
        images: the indexed paths.
    """

    def __init__(self, images: Sequence[Path], splits_by_name: Mapping[str, str]) -> None:
        """Index images by the trailing components of their paths.

        Args:
            images: every image of the data set.
            splits_by_name: `DataSettings.splits_by_name`.
        """
        self.images = images
        self._splits_by_name = splits_by_name
        self._common_directory = find_common_directory(images)
        self._images_by_path_suffix: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for image in images:
            directories = _get_parent_names(image)
            for name in map(normalize_name, (image.name, image.stem)):
                for start in range(len(directories) + 1):
                    self._images_by_path_suffix[*directories[start:], name].append(image)

    @cached_property
    def splits(self) -> set[str]:
        """The splits of the images' directories, including "" if a directory has no split."""
        return set(map(self.get_split, {image.parent: image for image in self.images}.values()))

    @cached_property
    def subset_names(self) -> set[str]:
        """The normalized directory names that identify a subset; see `naming.get_subset_words`."""
        names = {
            name
            for image in self.images
            for name in get_directory_names(image, self._common_directory)
        }
        return {normalize_name(name) for name in names if naming.get_subset_words([name])}

    def has_stem(self, stem: str) -> bool:
        """Test whether an image has a given name.

        Args:
            stem: a file name without its suffix, in any letter case.

        Returns:
            True if at least one image matches.
        """
        return (normalize_name(stem),) in self._images_by_path_suffix

    def get_split(self, image: Path) -> str:
        """Infer an image's split from its directories.

        Args:
            image: one of `images`.

        Returns:
            "train", "val" or "test", or "" if its directories have no split.
        """
        names = get_directory_names(image, self._common_directory)
        return naming.get_path_split(names, self._splits_by_name)

    def find_images(self, reference: str, document: Path, split: str = "") -> list[Path]:
        """Find the images that a name or path refers to.

        An image matches by its name or else its stem, in any letter case, unless `reference` names
        one of `subset_names` that does not contain it. Ties are broken by the longest matching path
        suffix, then by `split`, and then by the distance to `document`.

        Args:
            reference: a name or path, possibly from another machine or operating system.
            document: the file that contains `reference`.
            split: the split that `document` describes, or "".

        Returns:
            The best matches. More than one means that `reference` is ambiguous.
        """
        *directories, name = map(normalize_name, PureWindowsPath(reference).parts or [""])
        directories = directories[-_INDEXED_DEPTH:]
        stem, suffix = os.path.splitext(name)  # noqa: PTH122
        keys = (
            (*directories[start:], candidate)
            for start in range(len(directories) + 1)
            for candidate in ((name, stem) if suffix in IMAGE_SUFFIXES else (name,))
        )
        key = next((key for key in keys if key in self._images_by_path_suffix), ())
        matches = self._images_by_path_suffix.get(key, [])
        if len(matches) > 1:
            relative_key = (*_get_parent_names(document), *key)[-_INDEXED_DEPTH - 1 :]
            relative_matches = self._images_by_path_suffix.get(relative_key, [])
            matches = relative_matches if len(relative_matches) == 1 else matches
        if subset_names := self.subset_names.intersection(directories):
            matches = [
                image for image in matches if subset_names <= {*map(normalize_name, image.parts)}
            ]
        if len(matches) < 2:
            return matches
        ranks = [
            (
                bool(split) and self.get_split(image) == split,
                len(os.path.commonprefix([image.parent.parts, document.parent.parts])),  # noqa: RUF071
                image.parent == document.parent,
            )
            for image in matches
        ]
        best_rank = max(ranks)
        return [image for image, rank in zip(matches, ranks, strict=True) if rank == best_rank]


def find_common_directory(paths: Iterable[Path]) -> Path:
    """Find the deepest directory that contains all files.

    Only the directory names below it distinguish files, so only those give roles and splits.

    Args:
        paths: file paths, all absolute or all relative.

    Returns:
        The directory, or "." if `paths` is empty.
    """
    return Path(os.path.commonpath({os.path.dirname(path) for path in paths} or {""}))  # noqa: PTH120


def get_directory_names(path: Path, ancestor: Path) -> tuple[str, ...]:
    """List the directories between an ancestor directory and a file.

    Args:
        path: a file below `ancestor`.
        ancestor: a directory, usually from `find_common_directory`.

    Returns:
        The directory names, outermost first.
    """
    return path.parts[len(ancestor.parts) : -1]


def pair_files(image_paths: Sequence[Path], mask_paths: Sequence[Path]) -> Pairing:
    """Match images to masks by name, never by order.

    If both have split directories, files are paired within each split. The other directory names
    must match too, unless that gives no pair at all.

    Args:
        image_paths: the image files.
        mask_paths: the mask files.

    Returns:
        The pairs, the ambiguous matches, and the unpaired files.
    """
    common_directory = find_common_directory([*image_paths, *mask_paths])
    images = [_parse_path(path, common_directory) for path in image_paths]
    masks = [_parse_path(path, common_directory) for path in mask_paths]
    scope_keys: list[_ScopeKey] = [lambda file: file.subset_words, lambda _: ()]
    if not (any(file.split for file in images) and any(file.split for file in masks)):
        scope_keys.insert(0, lambda file: (file.split, file.subset_words))
        return _pair_with_fallbacks(images, masks, scope_keys)
    pairings = [
        _pair_with_fallbacks(
            [file for file in images if file.split == split],
            [file for file in masks if file.split == split],
            scope_keys,
        )
        for split in dict.fromkeys(file.split for file in [*images, *masks])
    ]
    return Pairing(*(list(chain(*lists)) for lists in zip(*pairings, strict=True)))


def _get_parent_names(path: Path) -> tuple[str, ...]:
    return tuple(map(normalize_name, path.parts[-_INDEXED_DEPTH - 1 : -1]))


def _parse_path(path: Path, common_directory: Path) -> _ParsedPath:
    names = get_directory_names(path, common_directory)
    split = naming.get_path_split(names, {})
    return _ParsedPath(
        path, split, naming.get_subset_words(names), naming.make_pairing_keys(path.stem)
    )


def _pair_with_fallbacks(
    images: list[_ParsedPath], masks: list[_ParsedPath], scope_keys: list[_ScopeKey]
) -> Pairing:
    """Pair with the first of `scope_keys` that gives any match."""
    images = _remove_common_suffix(images)
    masks = _remove_common_suffix(masks)
    for scope_key in scope_keys:
        pairing = _pair_within_scopes(images, masks, scope_key)
        if pairing.pairs or pairing.collisions:
            break
    return pairing


def _remove_common_suffix(files: list[_ParsedPath]) -> list[_ParsedPath]:
    """Remove the words that end every name, such as `_leftImg8bit`, from the loosest key."""
    reversed_words: list[Any] = [file.keys.words[::-1] for file in files]
    suffix = os.path.commonprefix(reversed_words) if len(set(reversed_words)) > 1 else ()  # noqa: RUF071
    return [
        file._replace(keys=file.keys._replace(words=words[len(suffix) :]))
        for file, words in zip(files, reversed_words, strict=True)
    ]


def _pair_within_scopes(
    images: list[_ParsedPath], masks: list[_ParsedPath], scope_key: _ScopeKey
) -> Pairing:
    """Pair by each of the `PairingKeys` in turn, passing unmatched files on to the next."""
    pairs = []
    collisions = []
    for key_index in range(len(naming.PairingKeys._fields)):
        groups: dict[Hashable, tuple[list[_ParsedPath], ...]] = defaultdict(lambda: ([], []))
        for role_index, files in enumerate((images, masks)):
            for file in files:
                groups[scope_key(file), file.keys[key_index]][role_index].append(file)
        images = []
        masks = []
        for group_images, group_masks in groups.values():
            if len(group_images) == len(group_masks) == 1:
                pairs.append((group_images[0].path, group_masks[0].path))
            elif group_images and group_masks:
                collisions.append([file.path for file in max(group_images, group_masks, key=len)])
            else:
                images += group_images
                masks += group_masks
    return Pairing(pairs, collisions, [file.path for file in images], [file.path for file in masks])

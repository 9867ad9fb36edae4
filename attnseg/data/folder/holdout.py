"""Generates a validation split for a data set that has none.

Near-duplicate images form a group, and the hash of a group's pixels selects its split. A new run's
split is therefore a function of the images and `data.val_share` only.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from attnseg.data.folder import naming
from attnseg.data.folder.near_duplicates import (
    SAME_IMAGE_THRESHOLD,
    SAME_SCENE_THRESHOLD,
    label_components,
    match_descriptors,
)
from attnseg.data.folder.statistics import ImageStatistics
from attnseg.data.folder.types import Diagnostics, TrainedModel

UNUSED_SPLIT = "unused"  # For video frames that are near-duplicates of validation frames.

SplitAssignment = dict[str, str]  # The split of each image, by its path below the data root.
_StatisticsByName = Mapping[str, ImageStatistics]  # With the same keys.


def make_training_split(
    images: _StatisticsByName,
    val_fraction: float,
    stored_split: Mapping[str, str],
    root: Path,
    diagnostics: Diagnostics,
) -> SplitAssignment:
    """Divide images into a training and a validation split.

    Args:
        images: the statistics of each image, by its path below the data root.
        val_fraction: the target fraction of validation images.
        stored_split: a resumed run's assignment, which is kept. Empty for a new run.
        root: the data root, for the error message.
        diagnostics: receives notes, and an error if one of the two splits would be empty.

    Returns:
        "train", "val" or `UNUSED_SPLIT` for each key of `images`.
    """
    assignment = dict(stored_split)
    if images.keys() - assignment.keys():
        assignment = _assign_images(images, val_fraction, stored_split, diagnostics) | assignment
    assignment = {name: assignment[name] for name in images}
    counts = Counter(assignment.values())
    if counts["train"] and counts["val"]:
        diagnostics.notes.append(
            f"There is no validation split, so {counts['val']:,} of {len(images):,} images are "
            "held out. A run stores its split in run.json."
        )
    elif not diagnostics.errors:
        diagnostics.add_error(
            root, f"{root} has too few different images for a validation split. Add more images."
        )
    return assignment


def make_evaluation_split(
    images: _StatisticsByName, val_fraction: float, model: TrainedModel
) -> SplitAssignment:
    """Select the images on which to evaluate a model. None of them is a training image.

    If most of the model's training images are present, `images` is its training data set, and its
    stored split applies. Otherwise, every image that it was not trained on is a validation image.

    Args:
        images: the statistics of each image, by its path below the data root.
        val_fraction: the target fraction of validation images, for images added since training.
        model: the model's stored split and training hashes.

    Returns:
        "train", "val" or `UNUSED_SPLIT` for each key of `images`.
    """
    train_hashes = set(model.train_hashes)
    trained_names = {
        name
        for name, image in images.items()
        if image.pixel_hash in train_hashes or image.file_hash in train_hashes
    }
    assignment = dict(model.generated_split)
    stored_train_count = list(assignment.values()).count("train")
    if not 0 < stored_train_count < 2 * len(trained_names):
        assignment = dict.fromkeys(images, "val")
    elif images.keys() - assignment.keys():
        groups = _group_images(images, SAME_SCENE_THRESHOLD)
        assignment = assign_groups(groups, val_fraction, assignment)
    return {name: "train" if name in trained_names else assignment[name] for name in images}


def assign_groups(
    groups: Mapping[str, str], val_fraction: float, stored_split: Mapping[str, str]
) -> SplitAssignment:
    """Assign images to splits, so that no group is in both.

    A new group is a validation group if its hash, scaled to [0, 1), is below `val_fraction`. Adding
    other groups therefore does not move it. The exception is a small data set, where the result
    could miss the target count by more than 50%: groups are then taken in the order of their hashes
    until the count is within that range.

    Args:
        groups: the group name of each image.
        val_fraction: the target fraction of validation images.
        stored_split: an earlier assignment of some images, which their groups keep. A group with
            images in both splits is assigned to "train".

    Returns:
        The split of each key of `groups`.
    """
    group_sizes = Counter(groups.values())
    group_splits = {
        groups[name]: split
        for split in ("val", "train")
        for name in stored_split.keys() & groups
        if stored_split[name] == split
    }
    image_count = len(groups)
    min_val_count = math.ceil(image_count * val_fraction / 2)
    max_val_count = min(max(1, int(1.5 * image_count * val_fraction)), image_count - 1)
    val_count = sum(group_sizes[group] for group, split in group_splits.items() if split == "val")
    new_groups = sorted(group_sizes.keys() - group_splits.keys(), key=_hash_to_fraction)
    for group in new_groups:
        is_candidate = _hash_to_fraction(group) < val_fraction or val_count < min_val_count
        if is_candidate and val_count + group_sizes[group] <= max_val_count:
            group_splits[group] = "val"
            val_count += group_sizes[group]
        else:
            group_splits[group] = "train"
    if not val_count and new_groups and len(group_sizes) > 1:
        group_splits[min(new_groups, key=group_sizes.__getitem__)] = "val"
    return {
        name: UNUSED_SPLIT if stored_split.get(name) == UNUSED_SPLIT else group_splits[group]
        for name, group in groups.items()
    }


def _assign_images(
    images: _StatisticsByName,
    val_fraction: float,
    stored_split: Mapping[str, str],
    diagnostics: Diagnostics,
) -> SplitAssignment:
    """Split by scene or, if nearly all images show one scene, by frame order or else by image."""
    groups = _group_images(images, SAME_SCENE_THRESHOLD)
    largest_group_size = max(Counter(groups.values()).values())
    if len(images) - largest_group_size >= val_fraction / 2 * len(images):
        return assign_groups(groups, val_fraction, stored_split)
    if assignment := _split_video_by_time(images, val_fraction):
        return assignment
    diagnostics.notes.append(
        "Nearly all images show the same scene, so the validation score will be optimistic. For an "
        "unbiased score, move these images into train/, and add other scenes in val/."
    )
    groups = _group_images(images, SAME_IMAGE_THRESHOLD)
    if len(set(groups.values())) < 2:
        groups = _group_images(images, math.inf)  # Groups only identical images.
    return assign_groups(groups, val_fraction, stored_split)


def _split_video_by_time(images: _StatisticsByName, val_fraction: float) -> SplitAssignment:
    """Hold out the last frames, and drop those similar to them. Return {} if too few remain."""
    names = sorted(images, key=lambda name: [word.zfill(20) for word in naming.tokenize_name(name)])
    val_count = math.ceil(val_fraction * len(names))
    if 2 * val_count > len(names):
        return {}
    descriptors = np.array([images[name].descriptor for name in names])
    matches = match_descriptors(
        descriptors[:-val_count], descriptors[-val_count:], SAME_SCENE_THRESHOLD
    )
    if (~matches).sum() < val_count:
        return {}
    splits = [UNUSED_SPLIT if is_match else "train" for is_match in matches] + ["val"] * val_count
    return dict(zip(names, splits, strict=True))


def _group_images(images: _StatisticsByName, threshold: float) -> dict[str, str]:
    """Name each image's group of copies, Roboflow augmentations and near-duplicates.

    An image's key is its pixel hash or, for Roboflow's `SOURCE.rf.HASH.jpg`, its source name. A
    group is named after its smallest key, so the name is independent of the order of `images`.
    """
    descriptors = {image.pixel_hash: image.descriptor for image in images.values()}
    labels = label_components(np.array(list(descriptors.values())), threshold)
    components = dict(zip(descriptors, labels, strict=True))
    keys = {}
    parents: dict[object, object] = {}  # A union-find forest over keys and component labels.

    def find_root(node: object) -> object:
        while parents.setdefault(node, node) != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for name, image in images.items():
        source_name, separator, _ = name.rpartition("/")[2].partition(".rf.")
        keys[name] = source_name if separator else image.pixel_hash
        parents[find_root(keys[name])] = find_root(components[image.pixel_hash])
    keys_by_root = defaultdict(list)
    for key in keys.values():
        keys_by_root[find_root(key)].append(key)
    group_names = {root: min(group_keys) for root, group_keys in keys_by_root.items()}
    return {name: group_names[find_root(key)] for name, key in keys.items()}


def _hash_to_fraction(group: str) -> float:
    return int.from_bytes(hashlib.sha256(ascii(group).encode()).digest()[:6]) / 2**48

"""Writes small datasets in the layouts of CamVid, VOC, SBD and Cityscapes."""

import numpy as np
from PIL import Image
from scipy.io import savemat


def save_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path, **options)
    return path


def make_mask(values, shape=(40, 56), seed=0):
    """Return an image and its mask of 4x4 random blocks. The colour determines the label."""
    blocks = np.random.default_rng(seed).choice(values, (4, 4)).astype(np.uint8)
    mask = np.array(Image.fromarray(blocks).resize(shape[::-1], Image.Resampling.NEAREST))
    return np.stack([mask * 7, mask * 20, 255 - mask * 13], -1), mask


def write_camvid(root, splits=(("train", 6), ("val", 3)), shapes=((40, 56),)):
    for split_index, (split, count) in enumerate(splits):
        for index in range(count):
            image, mask = make_mask(
                range(12), shapes[index % len(shapes)], 1000 * split_index + index
            )
            save_image(root / split / f"{split}{index}.png", image)
            save_image(root / f"{split}annot" / f"{split}{index}.png", mask)
    return root


def write_voc(root):
    """Write train (a, b) and val (c), all of class 1, and the unlabelled images d and e."""
    voc = root / "VOCdevkit" / "VOC2012"
    for name in "abcde":
        save_image(voc / "JPEGImages" / f"{name}.jpg", make_mask([1])[0])
    for name in "abc":
        mask = Image.fromarray(make_mask([1])[1])
        mask.putpalette([0, 0, 0, 128, 0, 0])
        save_image(voc / "SegmentationClass" / f"{name}.png", mask)
    list_directory = voc / "ImageSets" / "Segmentation"
    list_directory.mkdir(parents=True)
    (list_directory / "train.txt").write_text("a\nb\n")
    (list_directory / "val.txt").write_text("c\n")
    return voc


def write_sbd(root):
    """Write train (b, c, d) and val (e), all of class 2."""
    sbd = root / "benchmark_RELEASE" / "dataset"
    (sbd / "cls").mkdir(parents=True)
    for name in "bcde":
        image, mask = make_mask([2])
        save_image(sbd / "img" / f"{name}.jpg", image)
        savemat(sbd / "cls" / f"{name}.mat", {"GTcls": {"Boundaries": 0, "Segmentation": mask}})
    (sbd / "train.txt").write_text("b\nc\nd\n")
    (sbd / "val.txt").write_text("e\n")
    return sbd


def write_cityscapes(root, count=6):
    for index in range(count):
        image, mask = make_mask(range(34), (32, 64), index)
        city = ("lindau", "munster")[index % 2]
        stem = f"val/{city}/{city}_{index:06}_000019"
        save_image(root / f"leftImg8bit/{stem}_leftImg8bit.png", image)
        save_image(root / f"gtFine/{stem}_gtFine_labelIds.png", mask)
        save_image(root / f"gtFine/{stem}_gtFine_color.png", image)
    return root

"""One reader for each annotation format, selected by inspecting the dataset's files."""

from attnseg.data.files import IMAGE_SUFFIXES
from attnseg.data.folder.types import DataDirectory, SampleListing
from attnseg.data.formats import mask_directories, nnunet, shape_files, unsupported
from attnseg.errors import AttnsegError


def read_listing(directory: DataDirectory) -> SampleListing:
    """Detect a dataset's annotation format, and list its samples.

    Mask files take precedence over annotation files, unless most images have no mask.

    Args:
        directory: the data root's files, the `data.*` settings, and the diagnostics to add to.

    Returns:
        The samples and the class list.
    """
    if not any(path.suffix.lower() in IMAGE_SUFFIXES for path in directory.files):
        unsupported.reject_known_formats(directory.files)
        raise AttnsegError(
            f"{directory.root} has no images ({', '.join(IMAGE_SUFFIXES)}). Check the data root."
        )
    if listing := nnunet.read_listing(directory):
        return listing
    selection = mask_directories.select_images_and_masks(directory)
    has_masks = bool(selection.masks)
    has_few_masks = selection.is_inferred and 2 * len(selection.masks) < len(selection.images)
    if (has_few_masks or not has_masks) and (
        listing := shape_files.read_listing(directory, selection.images, has_masks)
    ):
        return listing
    if selection.images and selection.masks:
        return mask_directories.read_listing(directory, selection)
    unsupported.reject_known_formats(directory.files)
    raise AttnsegError(
        f"{directory.root} has no usable masks, or they cannot be distinguished from its images. "
        "Set `data.images=DIR` and `data.masks=DIR`."
    )

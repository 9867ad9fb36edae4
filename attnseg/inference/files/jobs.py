"""Finds the image files to predict, and assigns each a unique output name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path, PurePath, PureWindowsPath
from typing import NamedTuple

from attnseg.data.files import IMAGE_SUFFIXES, normalize_name, read_lines, walk_files
from attnseg.data.folder.tables import remove_blank_rows
from attnseg.errors import require

_BAND_SUFFIX_LENGTH = len("_0000")
# A comma, a semicolon, a tab, or a space after a file extension.
_COLUMN_SEPARATOR = re.compile(r"[,;\t]|(?<=\.\w{3}) |(?<=\.\w{4}) ")


class PredictionJob(NamedTuple):
    """One image to predict.

    Attributes:
        image: the image file.
        name: the path of its outputs relative to the output directory, without an extension.
        extra_bands: the files of its other bands, if each band has its own file.
    """

    image: Path
    name: PurePath
    extra_bands: tuple[Path, ...] = ()


def find_jobs(inputs: Sequence[Path]) -> list[PredictionJob]:
    """List the images to predict, each once.

    Args:
        inputs: image files, and directories to search recursively.

    Returns:
        The jobs, named by their path within the input directory, or by the stem of an input file.
    """
    jobs: dict[Path, PredictionJob] = {}
    for input_path in inputs:
        root = input_path.parent
        files = [input_path]
        if input_path.is_dir():
            root = input_path
            files = [path for path in walk_files(root) if path.suffix.lower() in IMAGE_SUFFIXES]
            require(files, f"{root} has no images ({', '.join(IMAGE_SUFFIXES)}).")
        for path in files:
            job = PredictionJob(path, path.relative_to(root).with_suffix(""))
            jobs.setdefault(path.parent.resolve() / path.name, job)
    return list(jobs.values())


def group_band_files(jobs: Sequence[PredictionJob], band_file_count: int) -> list[PredictionJob]:
    """Merge the jobs for `case_0000.png`, `case_0001.png`, ... into one job named `case`.

    Args:
        jobs: one job per file.
        band_file_count: the number of files per training image. If it is 1, nothing is merged.

    Returns:
        One job per image.
    """
    if band_file_count == 1:
        return list(jobs)
    suffixes = [f"_{band:04}" for band in range(band_file_count)]
    grouped_jobs: dict[Path, PredictionJob] = {}
    for job in jobs:
        case_name = job.image.stem[:-_BAND_SUFFIX_LENGTH]
        if case_name and job.image.stem[-_BAND_SUFFIX_LENGTH:] in suffixes:
            paths = [job.image.with_stem(case_name + suffix) for suffix in suffixes]
            job = PredictionJob(paths[0], job.name.with_name(case_name), tuple(paths[1:]))
        grouped_jobs.setdefault(job.image, job)
    return list(grouped_jobs.values())


def select_listed_jobs(jobs: Sequence[PredictionJob], list_file: Path) -> list[PredictionJob]:
    """Keep only the jobs that a list file names.

    Args:
        jobs: the candidates.
        list_file: a text file with an image's stem, name or path in each line or first column.

    Returns:
        The listed jobs, in the order of `jobs`.
    """
    jobs_by_name = defaultdict(list)
    for job in jobs:
        components = job.image.absolute().parts
        relative_paths = ["/".join(components[index:]) for index in range(1, len(components))]
        for name in (*relative_paths, job.image.absolute(), job.image.stem, job.name):
            jobs_by_name[normalize_name(str(name))].append(job)
    rows = remove_blank_rows(read_lines(list_file))
    require(rows, f"{list_file} is empty. List one image on each line.")
    selected_jobs = set()
    for row in rows:
        cells = (row, _COLUMN_SEPARATOR.split(row)[0])
        names = [normalize_name(PureWindowsPath(cell.strip('" ')).as_posix()) for cell in cells]
        matches = next((jobs_by_name[name] for name in names if name in jobs_by_name), [])
        require(
            matches,
            f"{list_file} lists {row[:200]!r}, which matches no input image. Correct the line, "
            "or remove it if it is a header.",
        )
        selected_jobs.update(matches)
    return [job for job in jobs if job in selected_jobs]


def deduplicate_output_names(jobs: Sequence[PredictionJob]) -> list[PredictionJob]:
    """Resolve name collisions by adding parent directories, then the extension, then a number.

    Args:
        jobs: at least one job.

    Returns:
        The same jobs, with names that are unique even on a case-insensitive file system.
    """
    renamed_jobs = list(jobs)
    _prepend_directories(renamed_jobs)
    _append_extensions(renamed_jobs)
    _append_numbers(renamed_jobs)
    return renamed_jobs


def _prepend_directories(jobs: list[PredictionJob]) -> None:
    """Add one parent directory at a time to the colliding names of different directories."""
    for _ in range(max(len(job.image.absolute().parts) for job in jobs)):
        for indices in _find_name_collisions(jobs):
            if len({jobs[index].image.absolute().parent for index in indices}) == 1:
                continue
            for index in indices:
                job = jobs[index]
                components = job.image.absolute().with_suffix("").parts[1:]
                components = components[-len(job.name.parts) - 1 :]
                jobs[index] = job._replace(name=PurePath(*(x for x in components if x != "..")))


def _append_extensions(jobs: list[PredictionJob]) -> None:
    for index in chain(*_find_name_collisions(jobs)):
        job = jobs[index]
        jobs[index] = job._replace(name=PurePath(f"{job.name}{job.image.suffix}"))


def _append_numbers(jobs: list[PredictionJob]) -> None:
    while collisions := _find_name_collisions(jobs):
        for indices in collisions:
            for number, index in enumerate(indices[1:], 2):
                jobs[index] = jobs[index]._replace(name=PurePath(f"{jobs[index].name}-{number}"))


def _find_name_collisions(jobs: Sequence[PredictionJob]) -> list[list[int]]:
    """Return the indices of each group of jobs whose names are equal, ignoring case."""
    indices_by_name = defaultdict(list)
    for index, job in enumerate(jobs):
        indices_by_name[normalize_name(str(job.name))].append(index)
    return [indices for indices in indices_by_name.values() if len(indices) > 1]

"""Times the commands `attnseg check` and `attnseg predict`: `make bench-folders`."""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks import inputs, runner
from benchmarks.results import format_cells
from benchmarks.workloads import CLASS_COUNT

_SUITES = ("check", "mixed", "large")
_HEADER = "| Command | Input | Seconds | Peak GiB | Notes |\n|---|---|--:|--:|---|"
_MIXED_SIZES = [
    *((375, 500), (366, 488), (333, 500), (334, 500), (500, 375), (500, 334)),
    *((240, 320), (233, 301), (480, 640), (427, 640), (120, 160), (701, 933)),
]
_POLYGON_COUNT = 100_000
_POLYGON_IMAGE_COUNT = 10
_TILE_SIZE = 640
_POLL_INTERVAL_SECONDS = 0.05


class ResourceUsage(NamedTuple):
    """The wall-clock time and peak memory of one command, including its start-up."""

    seconds: float
    peak_bytes: int


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.check_and_predict", description=__doc__
    )
    parser.add_argument(
        "--part",
        dest="suites",
        choices=_SUITES,
        action="append",
        help="check datasets, predict images of mixed sizes, or predict large images; repeatable "
        "(default: all)",
    )
    parser.add_argument("--voc", type=Path, metavar="VOC2012", help="time `check` on real images")
    parser.add_argument(
        "--images", type=int, default=120, help="the number of images of mixed sizes (default: 120)"
    )
    arguments = parser.parse_args()
    suites = arguments.suites or _SUITES
    with runner.open_scratch_directory() as directory:
        print(_HEADER)
        if "check" in suites:
            _benchmark_check(directory, arguments.voc)
        if "mixed" in suites or "large" in suites:
            runner.call_in_subprocess("check_and_predict.write_bundle", directory / "bundle")
        if "mixed" in suites:
            _benchmark_mixed_sizes(directory, arguments.images)
        if "large" in suites:
            _benchmark_large_images(directory)


def write_bundle(path: Path) -> None:
    """Save the model of the recipe named `folder`, with random weights."""
    import jax

    import attnseg
    from attnseg.data.datasets import DATASETS
    from attnseg.training.model_config import get_model_arguments

    config = attnseg.load_config("folder", {"model.scale": 1.0})
    model_arguments = get_model_arguments(config, CLASS_COUNT)
    model, variables = attnseg.create(**model_arguments, key=jax.random.key(0), pretrained=False)
    attnseg.save(model, variables, path, classes=DATASETS["voc"].label_schema, progress=False)


def measure_model_only_fraction(directory: Path) -> float:
    """Return the throughput of file prediction relative to `apply` on images in memory.

    Both are timed after compilation. `apply` runs in one or two threads, whichever is faster.
    """
    import jax

    import attnseg
    from attnseg.data.image_io import read_image_shape
    from attnseg.inference.files.jobs import find_jobs
    from attnseg.inference.files.outputs import OutputWriter
    from attnseg.inference.files.pipeline import predict_files

    model, variables = attnseg.load(directory / "bundle")
    shapes = {job: read_image_shape(job.image) for job in find_jobs([directory / "mixed"])}
    images = jax.device_put([attnseg.read_image(job.image) for job in shapes])
    options = attnseg.InferenceOptions(tile=_TILE_SIZE)
    writer = OutputWriter(directory / "out", attnseg.load_legend(directory / "bundle"))

    def apply_model(image: jax.Array) -> None:
        attnseg.apply(model, variables, image).block_until_ready()

    def run_model_only(thread_count: int, arrays: list[jax.Array]) -> None:
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(apply_model, arrays))

    run_file_prediction = partial(predict_files, model, variables, shapes, options, writer, 0)
    one_image_per_shape = list({image.shape: image for image in images}.values())
    run_model_only(2, one_image_per_shape)  # This call and the next one compile.
    run_file_prediction()
    (one_thread_seconds,) = runner.time_calls(partial(run_model_only, 1, images))
    (file_prediction_seconds,) = runner.time_calls(run_file_prediction)
    (two_thread_seconds,) = runner.time_calls(partial(run_model_only, 2, images))
    return min(one_thread_seconds, two_thread_seconds) / file_prediction_seconds


def _benchmark_check(directory: Path, voc_root: Path | None) -> None:
    for pair_count in (1_000, 10_000):
        root = directory / f"pairs{pair_count}"
        _write_image_mask_pairs(root, pair_count, voc_root)
        _print_row("check", f"{pair_count:,} image-mask pairs", _run_check(root))
    for height, width in ((600, 800), (3000, 4000)):
        root = directory / f"polygons{height}"
        _write_coco_dataset(root, height, width)
        description = (
            f"{_POLYGON_COUNT:,} COCO polygons on {_POLYGON_IMAGE_COUNT} images of {height}x{width}"
        )
        _print_row("check", description, _run_check(root))


def _benchmark_mixed_sizes(directory: Path, image_count: int) -> None:
    image_directory = directory / "mixed"
    image_directory.mkdir()
    for index in range(image_count):
        image, _ = inputs.make_example(_MIXED_SIZES[index % len(_MIXED_SIZES)], index)
        Image.fromarray(image).save(image_directory / f"{index}.jpg", quality=95)
    description = f"{image_count} images of {min(image_count, len(_MIXED_SIZES))} sizes"
    usage = _run_predict(directory, image_directory)
    _print_row("predict", f"{description}, cold compilation cache", usage)
    fraction = runner.call_in_subprocess("check_and_predict.measure_model_only_fraction", directory)
    note = f"{fraction:.0%} of model-only throughput"
    usage = _run_predict(directory, image_directory)
    _print_row("predict", f"{description}, warm compilation cache", usage, note)


def _benchmark_large_images(directory: Path) -> None:
    path = directory / "large.jpg"
    tile, _ = inputs.make_example((1000, 1000), 0)
    for size in (2530, 8000):
        Image.fromarray(np.tile(tile, (8, 8, 1))[:size, :size]).save(path)
        _print_row("predict", f"One {size}x{size} image", _run_predict(directory, path))


def _write_image_mask_pairs(root: Path, pair_count: int, voc_root: Path | None) -> None:
    """Create symbolic links that cycle through VOC's pairs, or through 100 synthetic pairs."""
    if voc_root is None:
        voc_root = root.with_name(f"voc{pair_count}")
        inputs.write_voc_dataset(voc_root, [(375, 500)] * 100, val_count=0)
    voc_root = voc_root.absolute()
    mask_paths = sorted(voc_root.glob("SegmentationClassAug/*.png"))
    mask_paths = mask_paths or sorted(voc_root.glob("SegmentationClass/*.png"))
    for name in ("images", "masks"):
        (root / name).mkdir(parents=True)
    for index in range(pair_count):
        mask_path = mask_paths[index % len(mask_paths)]
        (root / f"images/{index}.jpg").symlink_to(voc_root / f"JPEGImages/{mask_path.stem}.jpg")
        (root / f"masks/{index}.png").symlink_to(mask_path)


def _write_coco_dataset(root: Path, height: int, width: int) -> None:
    """Write images annotated with octagons that are 8 pixels wide at any image size."""
    rng = np.random.default_rng(0)
    angles = np.arange(8) * np.pi / 4
    octagon = 4 * np.stack([np.cos(angles), np.sin(angles)], 1)
    root.mkdir()
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(_POLYGON_IMAGE_COUNT)]
    for image in images:
        pixels = rng.integers(0, 256, (6, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((width, height)).save(root / image["file_name"])
    polygons = (rng.uniform(0, (width, height), (_POLYGON_COUNT, 1, 2)) + octagon).round(2)
    annotations = [
        {
            "image_id": index % _POLYGON_IMAGE_COUNT,
            "category_id": 1,
            "segmentation": [polygon.ravel().tolist()],
        }
        for index, polygon in enumerate(polygons)
    ]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]}
    (root / "annotations.json").write_text(json.dumps(content))


def _run_check(root: Path) -> ResourceUsage:
    return _run_command("check", str(root), f"--sheet={root}.html")


def _run_predict(directory: Path, input_path: Path) -> ResourceUsage:
    return _run_command(
        "predict",
        f"--workdir={directory / 'bundle'}",
        f"--out={directory / 'out'}",
        f"--tile={_TILE_SIZE}",
        str(input_path),
    )


def _run_command(*arguments: str) -> ResourceUsage:
    command = [sys.executable, "-m", "attnseg", *arguments]
    peak_bytes = 0
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=runner.CHECKOUT, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, runner.read_peak_resident_bytes(process.pid))
            time.sleep(_POLL_INTERVAL_SECONDS)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed with exit status {process.returncode}.")
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes)


def _print_row(command: str, description: str, usage: ResourceUsage, note: str = "") -> None:
    cells = (f"{usage.seconds:.1f}", f"{usage.peak_bytes / 2**30:.2f}")
    print(format_cells(f"`{command}`", description, *cells, note), flush=True)


if __name__ == "__main__":
    main()

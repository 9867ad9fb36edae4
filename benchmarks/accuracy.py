"""Measures time to accuracy on CamVid against DeepLabV3+ in PyTorch: `make bench-accuracy`.

attnseg's time covers the complete `train` command, and the baseline's only its training steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import runner
from benchmarks.results import format_cells

_DEFAULT_RECIPE = "camvid_apam_dinov2s_quick"
_HEADER = "| Network | Val mIoU | Seconds | Speedup | Notes |\n|---|--:|--:|--:|---|"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("root", help="the CamVid directory")
    parser.add_argument("--recipe", default=_DEFAULT_RECIPE, help="attnseg's recipe or config file")
    parser.add_argument(
        "--seconds", type=float, default=300, help="each baseline's training time (default: 300)"
    )
    arguments = parser.parse_args()
    with runner.open_scratch_directory() as directory:
        print(runner.describe_machine()[0], flush=True)
        miou, seconds = _train_attnseg(arguments.recipe, arguments.root, directory)
        print(f"\n{_HEADER}")
        row = format_cells(f"`{arguments.recipe}`", f"{miou:.1f}", f"{seconds:.0f}", "", "")
        print(row, flush=True)
        for name, is_tuned in (("DeepLabV3+", False), ("DeepLabV3+, tuned", True)):
            baseline_miou, step_count, dtype = runner.call_in_subprocess(
                "pytorch.deeplab.train_and_evaluate", arguments.seconds, arguments.root, is_tuned
            )
            row = format_cells(
                name,
                f"{baseline_miou:.1f}",
                f"{arguments.seconds:.0f}",
                f"{arguments.seconds / seconds:.2f}" if miou >= baseline_miou else "not reached",
                f"{step_count} steps in {dtype}",
            )
            print(row, flush=True)


def _train_attnseg(recipe: str, root: str, directory: Path) -> tuple[float, float]:
    """Run `attnseg train` with empty caches, and return its final mIoU and wall-clock time."""
    cache_directory = Path(tempfile.mkdtemp(dir=directory))
    workdir = cache_directory / "run"
    arguments = [f"--config={recipe}", f"--workdir={workdir}", f"--config.data.root={root}"]
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "attnseg", "train", *arguments],
        env=os.environ | runner.make_cache_environment(cache_directory),
        check=True,
    )
    seconds = time.perf_counter() - start_time
    return json.loads((workdir / "final_scores.json").read_text())["miou"], seconds


if __name__ == "__main__":
    main()

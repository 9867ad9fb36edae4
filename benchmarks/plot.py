"""Plots the first table of docs/results.md as docs/accuracy.svg: `python -m benchmarks.plot`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

_DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_ATTNSEG_COLOUR = "#1f5fbf"
_BASELINE_COLOUR = "#777777"


def read_camvid_runs() -> list[tuple[str, float, float]]:
    """Return each run's name, training time in core-minutes, and mIoU."""
    table = re.search(r"(^\|.*\n)+", (_DOCS_DIRECTORY / "results.md").read_text(), re.MULTILINE)[0]
    header, _, *lines = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    rows = [dict(zip(header, cells, strict=True)) for cells in lines]
    return [
        (row["Run"], float(row["Minutes"]) * int(row["Cores"]), float(row["mIoU"])) for row in rows
    ]


def main() -> None:
    # A fixed hash salt and no date make the file reproducible.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "attnseg"})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, core_minutes, miou in read_camvid_runs():
        is_attnseg = name.startswith("`")  # Only recipe names are formatted as code.
        colour = _ATTNSEG_COLOUR if is_attnseg else _BASELINE_COLOUR
        axes.plot(core_minutes, miou, "o", color=colour)
        axes.annotate(
            name.strip("`"),
            (core_minutes, miou),
            color=colour,
            size=9,
            xytext=(5, 6 if is_attnseg else -9),
            textcoords="offset points",
            va="center",
        )
    axes.set(xscale="log", xlim=(2, 300), xlabel="Minutes x CPU cores", ylabel="CamVid val mIoU")
    ticks = [3, 10, 30, 100, 300]
    axes.set_xticks(ticks, map(str, ticks))
    axes.margins(y=0.1)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(_DOCS_DIRECTORY / "accuracy.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

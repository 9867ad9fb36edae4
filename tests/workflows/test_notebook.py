"""Runs the first example of docs/workflow.md in a Jupyter kernel, on a tiny model."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import attnseg
from tests.files import make_mask, save_image

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

CHECKOUT = Path(__file__).parents[2]
SETUP_CELL = """
import gc, logging, os, signal, sys, threading, warnings
sys.path.insert(0, CHECKOUT)
import jax, attnseg
from tests.tiny import add_tiny_backbones

add_tiny_backbones()
load_config, create = attnseg.load_config, attnseg.create
TINY_FIELDS = {
    "model.backbone": "tiny", "model.pretrained": False, "model.frozen": "nothing",
    "model.patch_stride": 14, "model.apam.width": 8, "model.apam.decoder_width": 8,
    "model.scale": 1, "augment.crop": (32, 32), "train.steps": 2, "train.batch_size": 2,
}
attnseg.load_config = lambda recipe, overrides: load_config(recipe, overrides | TINY_FIELDS)
attnseg.create = lambda **kwargs: create(**kwargs | {"backbone": "tiny", "pretrained": False})

def read_process_settings():
    loggers = [logging.getLogger(name) for name in (None, "attnseg")]
    return {
        "environment": {
            name: value for name, value in os.environ.items()
            if name.startswith(("JAX", "XLA", "GLIBC"))
        },
        "jax": {name: value for name, value in jax.config.values.items() if name in JAX_OPTIONS},
        "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)],
        "loggers": [(x.level, x.propagate, list(x.handlers), list(x.filters)) for x in loggers],
        "streams": (sys.stdout, sys.stderr, sys.unraisablehook),
        "gc": gc.get_threshold(),
        "torch": sys.modules.get("torch", "absent"),
        "directory": os.getcwd(),
    }

JAX_OPTIONS = set(jax.config.values)
settings_before = read_process_settings()
"""
CHECK_CELL = """
for name, value in read_process_settings().items():
    assert value == settings_before[name], (name, value, settings_before[name])
import json, numpy
numpy.save("mask.npy", mask)
with open("scores.json", "w") as file:
    json.dump({"miou": scores.miou, "iou": scores.iou, "protocol": scores.protocol}, file)
"""


def write_dataset(root):
    for seed, split in enumerate(["train"] * 4 + ["val"] * 2 + ["test"] * 2):
        image, mask = make_mask([0, 1, 2], (40, 56), seed)
        save_image(root / split / f"images/{seed}.png", image)
        save_image(root / split / f"masks/{seed}.png", mask)
    (root / "classes.txt").write_text("background\nroad\ncar\n")


@pytest.mark.slow
def test_documented_workflow_runs_in_jupyter_and_changes_no_setting(tmp_path, monkeypatch):
    write_dataset(tmp_path / "my_data")
    Image.open(tmp_path / "my_data/test/images/7.png").save(tmp_path / "photo.jpg")
    example = re.findall(r"(?s)```python\n(.*?)```", (CHECKOUT / "docs/workflow.md").read_text())[0]
    cells = [f"CHECKOUT = {str(CHECKOUT)!r}", SETUP_CELL, example, CHECK_CELL]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    nbclient.NotebookClient(notebook, timeout=600).execute()

    scores = json.loads(Path("scores.json").read_text())
    assert list(scores["iou"]) == ["background", "road", "car"]
    assert scores["protocol"].startswith("folder test, 2 images")
    logits = attnseg.apply(*attnseg.load("runs/mine"), attnseg.read_image("photo.jpg"))
    assert (np.load("mask.npy") == logits.argmax(-1)).mean() > 0.99
    assert Path("model.onnx").stat().st_size > 0
    assert attnseg.Predictor.load("my_model").classes == ["background", "road", "car"]
    output = "".join(item.get("text", "") for item in notebook.cells[2].outputs)
    assert "No errors." in output
    assert "precision" in output.lower()

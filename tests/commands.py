"""Builds and runs command lines for a tiny model on a miniature dataset."""

import json

from attnseg.cli.main import main

TINY_FIELDS = {
    "data.name": "camvid",
    "augment.crop": "32,32",
    "model.backbone": "tiny",
    "model.apam.width": 8,
    "model.apam.decoder_width": 8,
}


def format_overrides(fields):
    return [f"--config.{name}={value}" for name, value in fields.items()]


def make_train_command(workdir, root, fields, recipe="demo"):
    head = fields.get("model.head", "apam")
    defaults = {
        name: value for name, value in TINY_FIELDS.items() if head == "apam" or ".apam." not in name
    }
    if head in ("unet", "segnet"):
        del defaults["model.backbone"]
    fields = defaults | {"data.root": root} | fields
    return ["train", f"--config={recipe}", f"--workdir={workdir}", *format_overrides(fields)]


def run_evaluate(workdir, output_directory, *options):
    output = output_directory / "scores.json"
    assert main(["evaluate", f"--workdir={workdir}", f"--json={output}", *options]) == 0
    return json.loads(output.read_text())

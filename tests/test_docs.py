import re
import shlex
from pathlib import Path

import pytest

import attnseg
from attnseg.cli.main import parse_arguments
from attnseg.config_loader import list_recipes, load_config

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]


def read_python_examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_api_examples_run():
    namespace = {"__name__": __name__}
    *linen_examples, nnx_example = sorted(
        read_python_examples("api.md"), key=lambda code: "nnx" in code
    )
    exec("\n".join(linen_examples), namespace)
    assert namespace["logits"].dtype == "float32"
    pytest.importorskip("flax.nnx", exc_type=ImportError)  # NNX may not support the newest JAX.
    exec(nnx_example, namespace)


def test_api_page_documents_every_public_name():
    page = (DOCS / "api.md").read_text() + (DOCS / "workflow.md").read_text()
    for name in attnseg.__all__:
        assert getattr(attnseg, name)
        assert re.search(rf"`(attnseg\.)?{name}[`(]", page), name


def test_links_and_anchors_resolve():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            text = "" if target.is_dir() else target.read_text()
            titles = (re.sub(r"[^\w -]", "", x.lower()) for x in re.findall(r"(?m)^#+ (.*)", text))
            assert not anchor or anchor in {x.replace(" ", "-") for x in titles}, (page, anchor)


def test_documented_commands_parse(monkeypatch):
    monkeypatch.chdir(DOCS.parent)
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    lines = re.findall(r"\b(?:attnseg (\w+)|python (\w+)\.py)([^#&\n]*)", shell)
    assert len(lines) > 30
    for command, script, options in lines:
        arguments = parse_arguments([command or script, *shlex.split(options)])
        if "config" in arguments:
            load_config(arguments.config or "demo", arguments.overrides)


def test_example_config_loads(tmp_path):
    (tmp_path / "mine.py").write_text(*read_python_examples("configs.md"))
    assert load_config(str(tmp_path / "mine.py")).model.backbone == "resnet50"


def test_recipe_table_matches_the_configs():
    rows = (DOCS / "configs.md").read_text().splitlines()
    for name in list_recipes():
        train = load_config(name).train
        table_cell = f"| {f'{train.steps:,}' if train.steps else 'auto'} x {train.batch_size} |"
        assert any(f"`{name}`" in row and table_cell in row for row in rows), name

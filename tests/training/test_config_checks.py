import re
import shlex
import shutil
from pathlib import Path

import pytest

import attnseg
from attnseg import AttnsegError
from attnseg.cli.arguments import parse_overrides
from attnseg.cli.main import main, parse_arguments
from attnseg.config_loader import list_recipes, load_config
from attnseg.configs import base
from attnseg.image_format import reset_warnings
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.training.config_checks import (
    check_frozen_encoder,
    check_overrides,
    explain_ignored_field,
)
from attnseg.training.model_config import get_model_arguments

CHECKOUT = Path(__file__).parents[2]
RELEASED = CHECKOUT / "tests/storage/released"


def format_overrides(text):
    return [f"--config.{field}" for field in text.split()]


@pytest.fixture(autouse=True)
def trained_configs(monkeypatch, tmp_path):
    configs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("attnseg.cli.train.train", lambda config, *_, **__: configs.append(config))
    return configs


def run_train(recipe, text, *options):
    return main(["train", f"--config={recipe}", *format_overrides(text), *options])


@pytest.mark.parametrize(
    ("override", "ignored_with", "applied_with"),
    [
        ("model.dilate_second=False", "", "model.backbone=resnet18"),
        ("model.dilate_second=False", "model.backbone=dinov2s", "model.backbone=resnet34"),
        ("model.dilate_second=False", "model.backbone=resnet18 model.head=dafe", None),
        ("model.psp.width=64", "", "model.head=psp"),
        ("model.apam.width=64", "model.head=fcn", ""),
        ("model.weights=w.safetensors", "model.pretrained=False", ""),
        ("model.weights=w.safetensors", "model.start_from=run", None),
        ("model.pretrained=False", "model.start_from=run", ""),
        ("model.backbone=resnet18", "model.head=segnet", ""),
        ("model.output_stride=8", "model.head=unet", ""),
        ("model.deep_stem=True", "model.head=unet", ""),
        ("model.multi_grid=1,2,4", "model.head=unet", ""),
        ("model.patch_stride=10", "model.head=unet", "model.backbone=dinov2s"),
        ("model.rematerialise=True", "model.frozen=backbone", ""),
        ("optimizer.layer_decay=0.9", "model.frozen=backbone", "model.backbone=dinov2s"),
        ("model.apam.fusion=concat", "model.apam.gau=F6", ""),
        ("model.apam.low_stage=1", "model.apam.gau=off", ""),
        ("model.dafe.scaled=False", "model.head=dafe model.dafe.position_attention=False", None),
        ("model.dfn.border_width=4", "model.head=dfn model.dfn.border_weight=0", "model.head=dfn"),
        ("model.danet.key_width=8", "model.head=danet model.danet.branches=cam", None),
        ("model.danet.aux_weight=2", "model.head=danet model.danet.branches=pam", None),
        ("augment.scale_range=1,2", "augment.scale_choices=1,2", ""),
        ("train.effort=50", "data.name=folder", "data.name=folder train.steps=0"),
        ("eval.overlap=0.5", "", "eval.window=64,64"),
        ("data.ignore=0", "data.name=camvid", "data.name=folder"),
    ],
)
def test_override_is_an_error_only_where_it_is_ignored(
    override, ignored_with, applied_with, capsys
):
    assert run_train("voc_apam_r101", f"{override} {ignored_with}") == 1
    assert f"--config.{override.partition('=')[0]} has no effect" in capsys.readouterr().err
    if applied_with is not None:
        assert run_train("voc_apam_r101", f"{override} {applied_with}") == 0


def test_built_in_dataset_reads_only_the_common_data_fields():
    config = base.get_config()
    applied = {name for name in config.data if not explain_ignored_field(config, f"data.{name}")}
    assert applied == {"name", "root", "train_split", "val_split", "workers"}


@pytest.mark.parametrize(
    ("head", "disabling_override"),
    [("apam", "gau=off"), ("danet", "branches=cam"), ("dfn", "border_weight=0")],
)
def test_head_width_is_reported_as_ignored_if_the_variables_stay_the_same(head, disabling_override):
    words = format_overrides(
        f"model.backbone=tiny model.head={head} model.{head}.{disabling_override}"
    )
    config = load_config("demo", parse_overrides(words))
    arguments = get_model_arguments(config, 2)
    shapes = get_variable_shapes(build_model(**arguments))
    for name in (name for name in config.model[head] if name.endswith("_width")):
        is_same = get_variable_shapes(build_model(**arguments | {name: 3})) == shapes
        assert is_same == bool(explain_ignored_field(config, f"model.{head}.{name}"))


@pytest.mark.parametrize(
    "command",
    [
        "check . --config.train.steps=3",
        "check . --config.data.root=other",
        "profile --config demo --config.train.batch_size=4",
        "profile --config demo --target t4 --config.eval.flip",
        "profile --config demo --config.model.psp.width=4",
        "table table3 --no_training --config.data.ignore=0",
        "table table3 --no_training --config.model.head=psp",
        "table table3 --no_training --seeds 0,1 --config.seed=3",
        "export --workdir {bundle} --out bundle --size 64",
        "export --workdir {bundle} --out bundle --batch_size 2",
        "export --workdir {bundle} --out bundle --head mine:Head",
        "predict --workdir {bundle} --out masks --overlap 0.5 .",
    ],
)
def test_every_command_rejects_options_without_an_effect(command, capsys):
    assert main([word.format(bundle=RELEASED / "bundle1") for word in command.split()]) == 1
    assert "no effect" in capsys.readouterr().err


@pytest.mark.parametrize(("study", "has_warning"), [("table5", False), ("table3", True)])
def test_table_warns_of_a_head_option_that_no_row_reads(study, has_warning, capsys):
    assert main(["table", study, "--no_training", "--config.model.psp.width=4"]) == 0
    assert ("has no effect" in capsys.readouterr().err) == has_warning


def test_run_resumes_with_an_ignored_override(capsys):
    shutil.copytree(RELEASED / "run2", "run")
    assert run_train("demo", "model.psp.width=7", "--workdir=run") == 0
    assert "has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["folder", "folder_long"])
@pytest.mark.parametrize("override", ["model.head=unet", "model.pretrained=False"])
def test_frozen_random_encoder_is_rejected_and_the_suggested_overrides_fix_it(
    recipe, override, trained_configs, capsys
):
    assert run_train(recipe, override) == 1
    suggested_flags = re.findall(r"--config\.\S+", capsys.readouterr().err)
    assert run_train(recipe, override, *suggested_flags) == 0
    assert (
        build_model(**get_model_arguments(trained_configs[0], 2) | {"scale": 1}).frozen == "nothing"
    )
    assert run_train(recipe, "model.head=unet model.start_from=run") == 0


def test_recipes_and_documented_training_commands_are_accepted():
    for name in list_recipes():
        check_frozen_encoder(load_config(name), [], is_resuming=False)
    text = "".join(path.read_text() for path in (CHECKOUT / "docs").glob("*.md"))
    pattern = r"(?:attnseg train|train\.py) --config (?:configs/)?(\w+)(?:\.py)?([^#&`\n]*)"
    commands = re.findall(pattern, text.replace("\\\n", ""))
    assert len(commands) > 8
    for recipe, options in commands:
        arguments = parse_arguments(["train", f"--config={recipe}", *shlex.split(options)])
        check_overrides(load_config(recipe, arguments.overrides), arguments.overrides)


def test_unknown_field_is_reported_as_unknown_rather_than_ignored():
    with pytest.raises(AttnsegError, match="Did you mean"):
        parse_arguments(["profile", "--config=demo", "--config.train.stesp=3"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.psp.width": 4}, "`model.psp.width` has no effect"),
        ({"model.pretrained": False}, "set `model.frozen=nothing`"),
    ],
)
def test_public_load_config_applies_the_same_checks(overrides, message):
    with pytest.raises(AttnsegError, match=message):
        attnseg.load_config("folder", overrides)


def test_train_warns_if_an_edited_config_freezes_random_weights(monkeypatch, caplog):
    monkeypatch.setattr("attnseg.training.loop.run_training", lambda *_, **__: None)
    reset_warnings()
    config = attnseg.load_config("folder")
    config.model.pretrained = False
    attnseg.train(config, "run")
    assert "will stay random" in caplog.text

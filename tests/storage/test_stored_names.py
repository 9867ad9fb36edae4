"""Variable and optimizer-state paths are serialization keys, so a rename breaks stored models.

`released/stored_names.json` was written by a released version. Add entries; never change one.
"""

import json
import re
from pathlib import Path

import jax
import pytest
from flax.traverse_util import flatten_dict

from attnseg.config_loader import load_config
from attnseg.models.backbones import BACKBONES
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.models.features import has_own_encoder
from attnseg.models.heads import HEADS
from attnseg.training.builders import build_optimizer
from attnseg.training.model_config import get_model_arguments

SNAPSHOT_PATH = Path(__file__).parent / "released/stored_names.json"
# Blocks with index 2 or more have the variable names of block 1, so they are only counted.
REPEATED_BLOCK = re.compile(r"backbone/(block|stage\d_)([2-9]|\d\d)/")

# The keys of both dicts must equal the keys in the snapshot file.
MODEL_OVERRIDES = {
    **{f"head {name}": f"head={name}" for name in HEADS},
    **{f"backbone {name}": f"backbone={name}" for name in BACKBONES if "tiny" not in name},
    "backbone resnet18, deep stem": "deep_stem=True",
    "head apam, F6": "apam.gau=F6",
    "head dafe, of the paper": "head=dafe dafe.normalised=False",
    "head dafe, ablated": "head=dafe dafe.pyramid=False dafe.position_attention=False",
    "head fcn, joined input": "head=fcn fcn.convs=2 fcn.join_input=True",
    "head linear, on dinov2s": "head=linear backbone=dinov2s",
}
OPTIMIZER_OVERRIDES = {
    f"optimizer {name}, frozen {frozen}, layer decay {decay}": (
        f"optimizer.name={name} model.frozen={frozen} optimizer.layer_decay={decay}"
    )
    for name in ("sgd", "adamw")
    for frozen in ("nothing", "lower_half")
    for decay in (1, 0.5)
}


def build_from_overrides(overrides):
    config = load_config("voc_apam_r101", dict(override.split("=") for override in overrides))
    return config, build_model(**get_model_arguments(config, 3))


def describe_variables(case):
    """Map each module path to its leaves' names and shapes."""
    fields = ["backbone=resnet18", *MODEL_OVERRIDES[case].split()]
    _, model = build_from_overrides(f"model.{field}" for field in fields)
    has_encoder = has_own_encoder(model.head)
    leaves = flatten_dict(get_variable_shapes(model))
    description = {"leaf count": len(leaves)}
    for (collection, *module, name), leaf in sorted(leaves.items()):
        path = "/".join(module)
        is_selected = has_encoder or (module[0] == "head") == case.startswith("head")
        if is_selected and not REPEATED_BLOCK.match(f"{path}/"):
            entry = f"{collection}:{name}:{'x'.join(map(str, leaf.shape))}"
            description[path] = f"{description.get(path, '')} {entry}".strip()
    return description


def describe_optimizer_state(case):
    config, model = build_from_overrides(
        ["model.backbone=dinov2s", *OPTIMIZER_OVERRIDES[case].split()]
    )
    layer = {"kernel": jax.ShapeDtypeStruct((1,), "float32")}
    params = {"backbone": {"block0": layer, "block11": layer}, "head": {"classifier": layer}}
    state = jax.eval_shape(build_optimizer(config, model).init, params)
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]


@pytest.mark.parametrize("case", MODEL_OVERRIDES)
def test_variable_names_match_snapshot(case):
    assert describe_variables(case) == json.loads(SNAPSHOT_PATH.read_text())[case]


@pytest.mark.parametrize("case", OPTIMIZER_OVERRIDES)
def test_optimizer_state_names_match_snapshot(case):
    assert describe_optimizer_state(case) == json.loads(SNAPSHOT_PATH.read_text())[case]

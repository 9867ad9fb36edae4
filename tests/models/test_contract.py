"""The properties that every combination of a head and a backbone must have."""

import jax
import numpy as np
import pytest
from jax.interpreters.partial_eval import dce_jaxpr

import attnseg
from attnseg.inference.functional import compute_logits
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.models.heads import HEADS
from tests.arrays import (
    RECIPE_DAFE_OPTIONS,
    compute_relative_error,
    make_pixels,
    make_random_variables,
)
from tests.tiny import SMALL_HEAD_OPTIONS

CASES = [
    *(pytest.param({"head": head, "backbone": "tiny"}, marks=pytest.mark.slow) for head in HEADS),
    {"head": "dafe", **RECIPE_DAFE_OPTIONS},
    {"head": "apam", "pooling": "max", "low_stage": 1, "output_stride": 16, "deep_stem": True},
    {"head": "apam", "backbone": "dinov2tiny", "low_stage": 1, "patch_stride": 11},
    {"head": "linear", "backbone": "dinov2tiny"},
    pytest.param(
        {"head": "dafe", "backbone": "dinov2tiny", **RECIPE_DAFE_OPTIONS}, marks=pytest.mark.slow
    ),
]


def build_small_model(head, **options):
    defaults = {"backbone": "resnet18", "num_classes": 5, **SMALL_HEAD_OPTIONS[head]}
    return build_model(head=head, **defaults | options)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case.values())))
def model_and_variables(request):
    model = build_small_model(**request.param)
    return model, make_random_variables(get_variable_shapes(model))


def test_padded_batch_matches_single_image(model_and_variables):
    images = make_pixels(2, 96, 64)
    padded = compute_logits(*model_and_variables, images, np.array([[65, 43], [96, 64]]))
    expected = attnseg.apply(*model_and_variables, images[0, :65, :43])
    assert (expected.shape, expected.dtype) == ((65, 43, 5), np.float32)
    assert compute_relative_error(padded[0, :65, :43], expected) < 1e-4


def test_bfloat16_is_close_to_float32(model_and_variables):
    model, variables = model_and_variables
    image = make_pixels(65, 43)
    logits = attnseg.apply(model.clone(dtype="bfloat16"), variables, image)
    assert logits.dtype == np.float32
    # Rounding changes some of SegNet's max-unpooling indices.
    tolerance = 0.3 if isinstance(model.head, HEADS["segnet"]) else 0.1
    assert 1e-5 < compute_relative_error(logits, attnseg.apply(model, variables, image)) < tolerance


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 31, 200)])
def test_apply_accepts_any_size_and_leading_axes(model_and_variables, shape):
    logits = jax.eval_shape(lambda x: attnseg.apply(*model_and_variables, x), make_pixels(*shape))
    assert logits.shape == (*shape, 5)


def test_every_parameter_affects_an_output(model_and_variables):
    model, variables = model_and_variables

    def compute_outputs(params):
        options = {"train": True, "auxiliary": True, "mutable": "batch_stats"}
        images = make_pixels(2, 33, 33)
        key = jax.random.key(0)
        return model.apply(variables | {"params": params}, images, rngs=key, **options)[0]

    jaxpr = jax.make_jaxpr(compute_outputs)(variables["params"]).jaxpr
    _, is_input_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    assert all(is_input_used)


@pytest.mark.parametrize(("head", "has_detail_branch"), [("linear", False), ("fcn", True)])
def test_vit_has_detail_branch_only_if_head_reads_stages(head, has_detail_branch):
    shapes = get_variable_shapes(build_small_model(head, backbone="dinov2tiny"))
    assert ("detail" in shapes["params"]) == has_detail_branch


def test_apam_without_gau_has_no_decoder():
    head_params = get_variable_shapes(build_small_model("apam", gau="off"))["params"]["head"]
    assert set(head_params) == {"reduce", "attention", "refine", "classifier", "aux"}


def test_dafe_without_pyramid_and_position_attention_has_dfn_variables():
    options = {"pyramid": False, "position_attention": False, **SMALL_HEAD_OPTIONS["dfn"]}
    expected = get_variable_shapes(build_small_model("dfn"))
    assert get_variable_shapes(build_small_model("dafe", **options)) == expected
    shapes = get_variable_shapes(build_small_model("dafe", position_attention=False))
    assert set(shapes["params"]["head"]["attention1"]) == {"hidden", "gate"}
    assert "pyramid" in shapes["params"]["head"]


def test_dafe_computes_auxiliary_outputs_only_on_request():
    model = build_small_model("dafe")

    def get_output_names(**options):
        def apply_model(variables):
            return model.apply(variables, make_pixels(1, 32, 32), **options)

        return set(jax.eval_shape(apply_model, get_variable_shapes(model)))

    assert get_output_names() == {"out"}
    auxiliary_names = {"aux2", "aux3", "aux4", "border1", "border2", "border3", "border4"}
    assert get_output_names(auxiliary=True) == {"out", *auxiliary_names}


def test_batch_norm_rejects_one_value_per_channel():
    model = build_small_model("dafe")
    with pytest.raises(attnseg.AttnsegError, match="batch size of 2"):
        jax.eval_shape(
            lambda v: model.apply(v, make_pixels(1, 64, 64), train=True, mutable="batch_stats"),
            get_variable_shapes(model),
        )

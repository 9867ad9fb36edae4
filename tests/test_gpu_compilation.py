"""Cross-compilation for GPUs. It needs only JAX's CUDA plugin: run `make test-compile`."""

import json
import math
import os
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnseg.cli.arguments import parse_overrides
from attnseg.config_loader import list_recipes, load_config
from attnseg.data.datasets import DATASETS
from attnseg.inference.functional import compute_logits
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.models.heads import HEADS
from attnseg.runtime.cross_compilation import use_compile_only_gpu
from attnseg.runtime.devices import PlatformJit
from attnseg.runtime.gpu_specs import GPU_SPECS, has_cuda_plugin
from attnseg.runtime.hlo_counts import count_bytes, list_kernels
from attnseg.training.builders import build_train_step
from attnseg.training.model_config import get_model_arguments
from attnseg.training.profiling import lower_for_gpu
from tests.cudnn import TRANSFORMATIONS, attend_with_mask

pytestmark = pytest.mark.skipif(not has_cuda_plugin(), reason="needs JAX's CUDA plugin")

H100 = GPU_SPECS["h100"]
# The fields that the `folder` recipes otherwise infer from the dataset.
INFERRED_FIELDS = {"augment.crop": (308, 308), "model.scale": 1.0, "train.steps": 1000}
# A sum of more terms than this has to accumulate in float32.
MAX_BFLOAT16_SUM_LENGTH = 8


def load_voc_config(*overrides):
    return load_config("voc_apam_r101", parse_overrides([f"--config.{x}" for x in overrides]))


def lower_programs(config):
    num_classes = len(DATASETS.get(config.data.name, DATASETS["voc"]).label_schema.classes)
    _, programs = lower_for_gpu(config, num_classes, H100)
    return {name: program.as_text() for name, program in programs.items()}


def get_longest_bfloat16_sum_length(stablehlo):
    """Return the number of terms in the longest sum that accumulates in bfloat16."""
    pattern = r"applies stablehlo.add across dimensions = \[([\d, ]*)\] : \(tensor<([\dx]*)xbf16>"
    return max(
        (
            math.prod(int(shape.split("x")[int(axis)]) for axis in re.findall(r"\d+", axes))
            for axes, shape in re.findall(pattern, stablehlo)
        ),
        default=0,
    )


def assert_uses_cuda_implementations(config):
    programs = lower_programs(config)
    has_attention = config.model.head in ("dafe", "danet") or "dinov2" in config.model.backbone
    assert ("fmhaSoftmaxBackward" in programs["train_step"]) == (
        has_attention and config.model.frozen != "backbone"
    )
    assert ("fmhaSoftmax" in programs["inference"]) == has_attention
    assert "stablehlo.while" not in programs["inference"]
    assert not re.search(r"rhs_dilate = \[(?!1, 1|2, 2)", programs["train_step"])
    assert get_longest_bfloat16_sum_length(programs["train_step"]) <= MAX_BFLOAT16_SUM_LENGTH


@pytest.mark.slow
@pytest.mark.parametrize("parity", ["even", "odd"])
@pytest.mark.parametrize("name", list_recipes())
def test_recipe_lowers_for_h100(name, parity):
    config = load_config(name)
    if config.data.name == "folder":
        config.update_from_flattened_dict(INFERRED_FIELDS)
    is_odd = parity == "odd"
    config.augment.crop = tuple(size + (size % 2 != is_odd) for size in config.augment.crop)
    assert_uses_cuda_implementations(config)


@pytest.mark.parametrize("crop", ["128,128", "97,161"])
@pytest.mark.parametrize("head", HEADS)
def test_head_lowers_for_h100(head, crop):
    config = load_voc_config(f"model.head={head}", "model.backbone=tiny", f"augment.crop={crop}")
    assert_uses_cuda_implementations(config)


def replicate_on_mesh(mesh, tree):
    sharding = jax.NamedSharding(mesh, jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


@pytest.mark.parametrize("head", ["dafe", "danet"])
def test_padded_batch_lowers_to_cudnn_attention(head):
    with use_compile_only_gpu(H100) as mesh:
        model = build_model(head=head, backbone="dinov2tiny", num_classes=3)
        inputs = (
            get_variable_shapes(model),
            np.zeros((2, 96, 160, 3), np.uint8),
            np.ones((2, 2), np.int32),
        )
        text = compute_logits.lower(model, *replicate_on_mesh(mesh, inputs)).as_text()
    assert "fmhaSoftmax" in text
    assert "stablehlo.while" not in text


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_cudnn_attention_lowers_under_transformation(name):
    with use_compile_only_gpu(H100) as mesh, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        inputs = [jax.ShapeDtypeStruct((2, size, 16), jnp.bfloat16) for size in (33, 37, 37)]
        transformed = jax.jit(TRANSFORMATIONS[name](attend_with_mask))
        text = transformed.lower(*replicate_on_mesh(mesh, inputs)).as_text()
    assert ("fmhaSoftmax" in text) == (name not in ("jvp", "jvp of grad", "grad of grad"))


@pytest.mark.parametrize("key_spec", [jax.P("batch"), jax.P()], ids=["sharded", "replicated"])
def test_cudnn_attention_shards_all_operands_across_two_gpus(key_spec):
    gradient = jax.grad(lambda *x: jnp.square(attend_with_mask(*x)).sum(), (0, 1, 2))
    with use_compile_only_gpu(H100, device_count=2) as mesh:
        inputs = [
            jax.ShapeDtypeStruct((4, 33, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
            for spec in (jax.P("batch"), key_spec, key_spec)
        ]
        text = PlatformJit(gradient).lower(*inputs).compile().as_text()
    calls = re.findall(
        r'custom_call_target="\w*\$fmha.*?operand_layout_constraints=(.*?)\}\}', text
    )
    assert len(calls) == 2
    assert all(set(re.findall(r"(?:bf16|s32)\[([1-9]\d*)", call)) == {"2"} for call in calls)


def test_train_step_on_two_gpus_communicates_no_activations():
    config = load_voc_config("model.backbone=tiny", "model.apam.width=32", "loss.dice=1")
    with use_compile_only_gpu(H100, device_count=2) as mesh:
        step = build_train_step(
            config, build_model(**get_model_arguments(config, 3)), [1] * 3, mesh
        )
        text = step.lower((8, 256, 256)).compile().as_text()
    collectives = re.findall(r"= (.*?) (all-[a-z\-]+|collective-permute)(?:-start)?\(", text)
    assert any(kind.startswith("all-reduce") for _, kind in collectives)
    gathered_bytes = [count_bytes(shape) for shape, kind in collectives if "reduce" not in kind]
    assert max(gathered_bytes, default=0) <= 2**15  # Only batch norm's partial sums are gathered.


def run_profile_command(tmp_path, recipe, target, *overrides):
    """Run `attnseg profile`, and return its JSON output and the training step's optimized HLO."""
    command = [sys.executable, "-m", "attnseg", "profile", f"--config={recipe}"]
    command += [f"--target={target}", f"--hlo={tmp_path}", f"--json={tmp_path / 'counts.json'}"]
    subprocess.run([*command, *(f"--config.{x}" for x in overrides)], check=True)
    profile = json.loads((tmp_path / "counts.json").read_text())
    programs = {
        name: (tmp_path / f"{name}.txt").read_text() for name in ("train_step", "inference")
    }
    assert all(profile[name]["kernels"] == len(list_kernels(programs[name])) for name in programs)
    return profile, programs["train_step"]


def list_buffer_shapes(hlo_text):
    entry = hlo_text[hlo_text.index("\nENTRY") :]
    return {tuple(map(int, x.split(","))) for x in re.findall(r"(?:f32|bf16)\[([\d,]+)\]", entry)}


@pytest.mark.slow
def test_resnet_train_step_stays_within_kernel_and_traffic_limits(tmp_path):
    profile, step_hlo = run_profile_command(tmp_path, "voc_apam_r101", "h100", "train.batch_size=8")
    assert profile["train_step"]["traffic_gb"] <= 60
    assert profile["train_step"]["kernels"] <= 2285
    # A large window means that a kernel's gradient runs as a slow forward convolution.
    assert not re.search(r"window=\{size=\d\d+x\d\d+", step_hlo)
    assert "rhs_dilate" not in step_hlo


@pytest.mark.slow
def test_dinov2_train_step_materializes_no_full_resolution_logits(tmp_path):
    overrides = ("loss.dice=1", "loss.hard_pixels=0.25", "augment.crop=504,504")  # 1,297 tokens.
    profile, step_hlo = run_profile_command(tmp_path, "voc_apam_dinov2s", "h100", *overrides)
    assert profile["train_step"]["fits"]
    kinds = [kernel.kind.removeprefix("mock") for kernel in list_kernels(step_hlo)]
    assert kinds.count("__cudnn$fmhaSoftmax") == kinds.count("__cudnn$fmhaSoftmaxBackward") == 12
    assert max(map(math.prod, list_buffer_shapes(step_hlo))) < 16 * 504 * 504 * 21 / 2


def test_t4_profile_uses_float32_and_t4_memory_limit(tmp_path):
    overrides = ("model.head=danet", "model.backbone=resnet18", "train.batch_size=512")
    profile, step_hlo = run_profile_command(tmp_path, "voc_apam_r101", "t4", *overrides)
    assert profile["dtype"] == "float32"
    assert "fmha" not in step_hlo
    assert (profile["train_step"]["fits"], profile["inference"]["fits"]) == (False, True)


def test_sharded_cudnn_attention_cache_key_is_stable_across_processes():
    script = """
import jax, numpy as np
from jax._src import compiler
from attnseg import ops
from attnseg.cli.process import enable_compilation_cache
from attnseg.runtime.cross_compilation import use_compile_only_gpu
from attnseg.runtime.gpu_specs import GPU_SPECS

enable_compilation_cache()
with use_compile_only_gpu(GPU_SPECS["h100"], device_count=2) as mesh:
    sharding = jax.NamedSharding(mesh, jax.P("batch"))
    x = jax.ShapeDtypeStruct((2, 33, 8), "bfloat16", sharding=sharding)
    lowered = ops.attend.lower(x, x, x)
assert "CustomSPMDPartitioning" in lowered.as_text()
options = compiler.get_compile_options(1, 1)
cpu = jax.devices()[0]
print(compiler._get_cache_key(options, cpu.client, lowered.compiler_ir(), np.array([cpu])))
"""
    compute_cache_key = partial(subprocess.check_output, [sys.executable, "-c", script])
    first_key = compute_cache_key()
    assert first_key.startswith(b"jit_attend")
    assert compute_cache_key() == first_key


def test_cli_runs_with_cuda_plugin_and_without_jax_platforms():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    flags = ["--config.model.head=unet", "--config.augment.crop=16,16"]
    command = [sys.executable, "-m", "attnseg", "profile", "--config=demo", *flags]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "Traceback" not in result.stderr

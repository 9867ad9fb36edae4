"""Writes identical random weights for attnseg and the PyTorch baseline."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from flax.traverse_util import flatten_dict, unflatten_dict

from attnseg.models.backbones.resnet import get_torch_name
from attnseg.models.factory import build_model, get_variable_shapes
from attnseg.models.segmenter import Variables
from benchmarks import inputs
from benchmarks.pytorch.tuning import autotune_attention
from benchmarks.workloads import Workload

# The PyTorch name of each variable of a Flax `ConvBN`.
_CONV_BN_NAMES = {
    "kernel": "conv.weight",
    "scale": "norm.weight",
    "bias": "norm.bias",
    "mean": "norm.running_mean",
    "var": "norm.running_var",
}
# The Flax layers that are concatenated into each layer of timm's transformer block.
_TIMM_BLOCK_LAYERS = {
    "norm1": ["norm1"],
    "attn.qkv": ["query", "key", "value"],
    "attn.proj": ["out"],
    "norm2": ["norm2"],
    "mlp.fc1": ["widen"],
    "mlp.fc2": ["narrow"],
}


def write_inputs(workloads: list[Workload], directory: Path) -> None:
    """Write the weights, datasets and autotuning results that the participants read."""
    for workload in workloads:
        write_weights(workload, directory)
        if workload.task in ("evaluation", "train.py"):
            inputs.ensure_voc_dataset(workload, directory)
        if workload.head == "dafe":
            autotune_attention(workload, directory)


def write_weights(workload: Workload, directory: Path) -> None:
    """Write random weights in both formats, scaled so that activations stay of order one."""
    flax_path = inputs.get_flax_weights_path(workload, directory)
    if flax_path.exists():
        return
    rng = np.random.default_rng(0)
    shapes = get_variable_shapes(build_model(**workload.model_arguments))
    arrays = {}
    for name, leaf in flatten_dict(shapes, sep="/").items():
        if name.endswith("kernel"):
            value = rng.standard_normal(leaf.shape, np.float32) / np.prod(leaf.shape[:3]) ** 0.5
        elif name.endswith(("bias", "mean", "class_token", "positions")):
            value = rng.normal(0, 0.05, leaf.shape)
        else:
            # A small scale at the end of each bottleneck branch limits the residual sum's growth.
            value = rng.uniform(0.9, 1.1, leaf.shape) * (0.3 if name.endswith("conv3/scale") else 1)
        arrays[name] = np.float32(value)
    np.savez(flax_path, **arrays)
    state_dict = convert_to_state_dict(unflatten_dict(arrays, sep="/"))
    torch.save(state_dict, inputs.get_pytorch_weights_path(workload, directory))


def convert_to_state_dict(variables: Variables) -> dict[str, torch.Tensor]:
    """Convert attnseg's variables to a state dict for `pytorch.networks.Segmenter`."""
    arrays = flatten_dict(variables["params"]) | flatten_dict(variables["batch_stats"])
    state_dict = {}
    if "class_token" in variables["params"]["backbone"]:
        state_dict = _convert_dinov2(variables["params"]["backbone"])
        arrays = {path: value for path, value in arrays.items() if path[0] != "backbone"}
    for (*layer_path, leaf_name), value in arrays.items():
        if layer_path[0] == "backbone":
            name = f"backbone.{get_torch_name((*layer_path[1:], leaf_name))}"
        elif (*layer_path, "scale") in arrays:
            name = ".".join([*layer_path, _CONV_BN_NAMES[leaf_name]])
        else:
            name = ".".join([*layer_path, "weight" if leaf_name == "kernel" else leaf_name])
        tensor = torch.from_numpy(np.array(value))
        # Flax kernels are HWIO, and PyTorch's are OIHW.
        state_dict[name] = tensor.permute(3, 2, 0, 1) if leaf_name == "kernel" else tensor
    return state_dict


def _convert_dinov2(params: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Convert the backbone's weights to timm's block layout, which has a single QKV layer."""
    arrays = {name: params[name] for name in ("class_token", "positions")}

    def add_layer(name: str, *layers: dict[str, Any]) -> None:
        weights = [x["kernel"][0, 0].T if "kernel" in x else x["scale"] for x in layers]
        arrays[f"{name}.weight"] = np.concatenate(weights)
        arrays[f"{name}.bias"] = np.concatenate([layer["bias"] for layer in layers])

    add_layer("patches", params["patches"])
    add_layer("norm", params["norm"])
    for block_name in (name for name in params if name.startswith("block")):
        block = params[block_name]
        prefix = block_name.replace("block", "blocks.")
        for timm_name, flax_names in _TIMM_BLOCK_LAYERS.items():
            add_layer(f"{prefix}.{timm_name}", *(block[name] for name in flax_names))
        arrays |= {f"{prefix}.ls{n}.gamma": block[f"gain{n}"] for n in (1, 2)}  # LayerScale.
    return {f"backbone.{name}": torch.from_numpy(np.array(x)) for name, x in arrays.items()}

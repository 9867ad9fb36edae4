"""The baseline's optimizations: autotuning, batch norm folding, memory layout and compilation."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from benchmarks import inputs
from benchmarks.pytorch import attention
from benchmarks.pytorch.networks import Segmenter, list_position_attention_blocks
from benchmarks.workloads import Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def autotune_attention(workload: Workload, directory: Path) -> None:
    """Save the name of the fastest attention implementation for a `dafe` workload.

    This runs in a separate process, so that it adds nothing to the baseline's time or memory.
    """
    is_evaluation = workload.task == "evaluation"  # Its batches hold a few VOC-sized images.
    batch_size = 1 if is_evaluation else workload.image_count
    height, width = (375, 500) if is_evaluation else workload.size
    position_count = height * width // 16  # The first block attends at stride 4.
    block = list_position_attention_blocks(Segmenter(**workload.model_arguments))[0]
    dtype = getattr(torch, workload.dtype)
    keys, values = (
        torch.empty(batch_size, position_count, layer.out_channels, dtype=dtype, device=DEVICE)
        for layer in (block.query, block.value)
    )
    name = attention.select_fastest_implementation(keys, values, workload.is_training)
    inputs.get_attention_choice_path(workload, directory).write_text(name)


def load_optimized_model(
    workload: Workload, directory: Path, use_dense_attention: bool = False
) -> Segmenter:
    """Load the baseline in channels-last layout.

    For training, the weights stay in float32, for autocast. For inference, batch norm is folded
    into them, and they are cast to the workload's dtype.
    """
    torch.backends.cudnn.benchmark = True
    model = Segmenter(**workload.model_arguments).train(workload.is_training)
    model.load_state_dict(torch.load(inputs.get_pytorch_weights_path(workload, directory)))
    if not workload.is_training:
        _fold_batch_norms(model.requires_grad_(False))
        for child in model.children():  # The model's input statistics stay in float32.
            child.to(getattr(torch, workload.dtype))
    choice_path = inputs.get_attention_choice_path(workload, directory)
    for block in list_position_attention_blocks(model):
        name = "dense" if use_dense_attention else choice_path.read_text()
        block.attend = attention.IMPLEMENTATIONS[name]
    return model.to(DEVICE, memory_format=torch.channels_last)


def compile_function(function: Callable[..., Any], workload: Workload) -> Callable[..., Any]:
    """Apply `torch.compile`, with frozen weights in inference and CUDA graphs for static shapes."""
    has_static_shapes = workload.task != "evaluation"
    torch._inductor.config.freezing = not workload.is_training
    torch._dynamo.config.recompile_limit = 100  # Beyond this limit, PyTorch falls back to eager.
    options = {"triton.cudagraphs": has_static_shapes and DEVICE == "cuda"}
    return torch.compile(function, dynamic=not has_static_shapes, options=options)


def make_autocast(dtype: str) -> torch.autocast:
    """Create the mixed-precision context for "bfloat16", or a disabled one for "float32"."""
    return torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16")


def transfer_as_nchw(images: Tensor) -> Tensor:
    """Move `[N, H, W, 3]` to the device, and view it as `[N, 3, H, W]` in channels-last layout."""
    return images.to(DEVICE, non_blocking=True).movedim(3, 1)


def _fold_batch_norms(model: nn.Module) -> None:
    """Fold each batch norm into the preceding sibling module, which is always its convolution."""
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())

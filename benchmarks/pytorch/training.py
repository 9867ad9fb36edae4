"""The baseline's losses and optimizer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.pytorch.networks import Logits, Segmenter
from benchmarks.workloads import IGNORE_INDEX

_BORDER_LOSS_WEIGHT = 0.5


def compute_total_loss(
    logits: Logits, labels: Tensor, valid_mask: Tensor, aux_weight: float
) -> Tensor:
    """Sum the main, auxiliary and border losses. `valid_mask` is False on a crop's padding."""
    total = F.cross_entropy(logits["out"], labels, ignore_index=IGNORE_INDEX)
    borders = _compute_border_targets(labels, valid_mask) if "border1" in logits else None
    for name, values in logits.items():
        if name.startswith("aux"):
            total = total + aux_weight * F.cross_entropy(values, labels, ignore_index=IGNORE_INDEX)
        elif borders is not None and name.startswith("border"):
            loss_mask = (labels != IGNORE_INDEX) | (borders > 0)
            loss_sum = (_compute_focal_loss(values[:, 0], borders) * loss_mask).sum()
            total = total + _BORDER_LOSS_WEIGHT * loss_sum / loss_mask.sum()
    return total


def make_optimizer(
    model: Segmenter, learning_rate: float, head_multiplier: float, weight_decay: float, steps: int
) -> tuple[torch.optim.SGD, torch.optim.lr_scheduler.PolynomialLR]:
    """Create fused SGD with momentum, and a polynomial learning-rate schedule over `steps`."""
    head_params = [x for name, x in model.named_parameters() if not name.startswith("backbone.")]
    param_groups = [
        {"params": model.backbone.parameters()},
        {"params": head_params, "lr": learning_rate * head_multiplier},
    ]
    sgd = torch.optim.SGD(
        param_groups, learning_rate, momentum=0.9, weight_decay=weight_decay, fused=True
    )
    return sgd, torch.optim.lr_scheduler.PolynomialLR(sgd, steps, 0.9)


def _compute_border_targets(labels: Tensor, valid_mask: Tensor) -> Tensor:
    """Mark the pixels on both sides of each label change, and dilate them with a 7x7 window."""
    edges = torch.zeros_like(valid_mask)
    for axis in (1, 2):
        length = labels.shape[axis] - 1
        is_change = (labels.diff(dim=axis) != 0) & valid_mask.narrow(axis, 1, length)
        edges.narrow(axis, 0, length).logical_or_(is_change)
        edges.narrow(axis, 1, length).logical_or_(is_change)
    dilated_rows = F.max_pool2d(edges.float(), (1, 7), stride=1, padding=(0, 3))
    return F.max_pool2d(dilated_rows, (7, 1), stride=1, padding=(3, 0)) * valid_mask


def _compute_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute each pixel's binary focal loss, with alpha 0.25 and gamma 2."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets.to(logits), reduction="none")
    return (0.75 - 0.5 * targets) * (targets - logits.sigmoid()) ** 2 * cross_entropy

"""SGD and AdamW with PyTorch's update rules, and the polynomial learning-rate schedule.

The names of the stages in each `optax.named_chain` are keys in stored checkpoints.
"""

from collections.abc import Callable
from typing import Any

import optax
from flax.traverse_util import path_aware_map

Schedule = Callable[[Any], Any]  # From the index of a step to its learning rate.
ParameterPath = tuple[Any, ...]  # Such as ("backbone", "stem", "kernel").


def make_poly_schedule(
    learning_rate: float, step_count: int, power: float, warmup_steps: int = 0
) -> Schedule:
    """Make the schedule `learning_rate * (1 - step / step_count) ** power`.

    Args:
        learning_rate: the initial learning rate, before warm-up is applied.
        step_count: the total number of steps.
        power: the exponent of the decay.
        warmup_steps: the length of a linear warm-up, which multiplies the schedule.

    Returns:
        A function of the 0-based step. Given a Python number, it runs on the host.
    """

    def compute_learning_rate(step: Any) -> Any:
        warmup_remaining = (step < warmup_steps) * (1 - (step + 1) / max(warmup_steps, 1))
        return learning_rate * (1 - warmup_remaining) * (1 - step / step_count) ** power

    return compute_learning_rate


def make_sgd(
    schedule: Schedule, momentum: float, weight_decay: float, head_multiplier: float
) -> optax.GradientTransformation:
    """Make SGD with momentum.

    Args:
        schedule: the backbone's learning rate.
        momentum: the decay of the momentum buffer.
        weight_decay: the L2 coefficient of every parameter, applied before momentum.
        head_multiplier: the factor on the learning rate of parameters outside the backbone.

    Returns:
        The optimizer.
    """
    return optax.named_chain(
        ("decay", optax.add_decayed_weights(weight_decay)),
        ("momentum", optax.trace(momentum)),
        *_make_learning_rate_stages(schedule, head_multiplier),
    )


def make_adamw(
    schedule: Schedule, momentum: float, weight_decay: float, head_multiplier: float
) -> optax.GradientTransformation:
    """Make AdamW.

    Args:
        schedule: the backbone's learning rate.
        momentum: beta1, the decay of the first moment.
        weight_decay: the decoupled decay of kernels, multiplied by each one's learning rate.
        head_multiplier: the factor on the learning rate of parameters outside the backbone.

    Returns:
        The optimizer.
    """
    kernel_mask = _make_mask(lambda path: path[-1] == "kernel")
    return optax.named_chain(
        ("moments", optax.scale_by_adam(momentum)),
        ("decay", optax.add_decayed_weights(weight_decay, kernel_mask)),
        *_make_learning_rate_stages(schedule, head_multiplier),
    )


OPTIMIZERS = {"sgd": make_sgd, "adamw": make_adamw}


def add_layer_decay(
    optimizer: optax.GradientTransformation,
    decay: float,
    count_layers_above: Callable[[str], int],
) -> optax.GradientTransformation:
    """Add layer-wise learning-rate decay to the backbone.

    Args:
        optimizer: the optimizer to wrap.
        decay: the ratio of each layer's learning rate to that of the layer above it.
        count_layers_above: maps the name of a backbone submodule to the exponent of `decay`.

    Returns:
        The wrapped optimizer.
    """

    def scale_update(path: ParameterPath, update: Any) -> Any:
        return update * decay ** count_layers_above(path[1]) if path[0] == "backbone" else update

    layer_scaling = optax.stateless(lambda updates, _: path_aware_map(scale_update, updates))
    return optax.named_chain(("optimizer", optimizer), ("layers", layer_scaling))


def scale_updates(
    optimizer: optax.GradientTransformation,
    factor: float,
    is_selected: Callable[[ParameterPath], bool],
) -> optax.GradientTransformation:
    """Multiply the learning rate of some parameters.

    Args:
        optimizer: the optimizer to wrap.
        factor: the multiplier.
        is_selected: tests whether it applies to a parameter.

    Returns:
        The wrapped optimizer.
    """
    scaling = optax.masked(optax.scale(factor), _make_mask(is_selected))
    return optax.named_chain(("optimizer", optimizer), ("scaling", scaling))


def mask_frozen_params(
    optimizer: optax.GradientTransformation, is_frozen: Callable[[ParameterPath], bool]
) -> optax.GradientTransformation:
    """Exclude frozen parameters from weight decay and from the optimizer state.

    Args:
        optimizer: the optimizer to wrap.
        is_frozen: tests whether a parameter is frozen. Its gradient must be zero.

    Returns:
        The wrapped optimizer.
    """
    return optax.masked(optimizer, _make_mask(lambda path: not is_frozen(path)))


def _make_learning_rate_stages(
    schedule: Schedule, head_multiplier: float
) -> list[tuple[str, optax.GradientTransformation]]:
    head_mask = _make_mask(lambda path: path[0] != "backbone")
    return [
        ("head", optax.masked(optax.scale(head_multiplier), head_mask)),
        ("rate", optax.scale_by_learning_rate(schedule)),
    ]


def _make_mask(is_selected: Callable[[ParameterPath], bool]) -> Callable[[Any], Any]:
    """Convert a predicate on parameter paths to the `mask` argument of optax."""
    return lambda params: path_aware_map(lambda path, _: is_selected(path), params)

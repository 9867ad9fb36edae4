"""Validates a config, and builds the schedule, optimizer and training step that it describes."""

from collections.abc import Sequence

import jax
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from attnseg.data.transforms import Augmentation
from attnseg.errors import require, require_choice, require_non_negative, require_positive
from attnseg.inference.options import InferenceOptions
from attnseg.losses import LossOptions, compute_class_weights
from attnseg.models.factory import build_model
from attnseg.models.segmenter import Segmenter
from attnseg.training.model_config import get_model_arguments
from attnseg.training.objectives import ObjectiveFactory, resolve_objective
from attnseg.training.optimizer import (
    OPTIMIZERS,
    Schedule,
    add_layer_decay,
    make_poly_schedule,
    mask_frozen_params,
    scale_updates,
)
from attnseg.training.step import TrainStep

# A frozen backbone's input kernel is trained if the images have bands other than RGB. The full
# learning rate, which is tuned for a new head, would erase its pretrained filters.
_INPUT_KERNEL_LEARNING_RATE_FACTOR = 0.03


def build_schedule(config: ConfigDict) -> Schedule:
    """Build the learning-rate schedule.

    Args:
        config: a config whose `train.steps` is resolved.

    Returns:
        The backbone's learning rate, as a function of the 0-based step.
    """
    options = config.optimizer
    return make_poly_schedule(
        options.learning_rate, config.train.steps, options.poly_power, options.warmup_steps
    )


def build_optimizer(config: ConfigDict, model: Segmenter) -> optax.GradientTransformation:
    """Validate the section `optimizer`, and build the optimizer.

    Args:
        config: a config whose `train.steps` is resolved.
        model: the network, which determines the frozen parameters and the order of the layers.

    Returns:
        The optimizer, including its schedule.
    """
    options = config.optimizer
    require_choice("optimizer.name", options.name, OPTIMIZERS)
    require_non_negative(**{f"optimizer.{key}": options[key] for key in options if key != "name"})
    require(options.momentum < 1, f"optimizer.momentum is {options.momentum}; it must be below 1.")
    optimizer = OPTIMIZERS[options.name](
        build_schedule(config), options.momentum, options.weight_decay, options.head_multiplier
    )
    if model.frozen != "nothing":
        optimizer = mask_frozen_params(optimizer, model.is_frozen)
    if model.frozen == "backbone" and model.needs_trainable_input_kernel():
        optimizer = scale_updates(
            optimizer, _INPUT_KERNEL_LEARNING_RATE_FACTOR, lambda path: path[0] == "backbone"
        )
    if (decay := options.layer_decay) != 1:
        require(decay < 1, f"optimizer.layer_decay is {decay}; it must be from 0 to 1.")
        require(
            hasattr(model.backbone, "count_layers_above"),
            f"optimizer.layer_decay is {decay}, but it is only for DINOv2 and other backbones "
            "with a method count_layers_above. Set `optimizer.layer_decay=1`.",
        )
        optimizer = add_layer_decay(optimizer, decay, model.backbone.count_layers_above)
    return optimizer


def build_loss_options(config: ConfigDict, class_pixels: Sequence[int]) -> LossOptions:
    """Validate the section `loss`, and compute the class weights.

    Args:
        config: a complete config.
        class_pixels: the number of training pixels of each class.

    Returns:
        The options that an objective receives.
    """
    options = config.loss
    require(
        0 <= options.class_balance <= 1,
        f"loss.class_balance is {options.class_balance}; it must be from 0 to 1.",
    )
    require(
        0 < options.hard_pixels <= 1,
        f"loss.hard_pixels is {options.hard_pixels}; it must be above 0 and at most 1.",
    )
    require_non_negative(**{"loss.dice": options.dice})
    class_weights = compute_class_weights(class_pixels, options.class_balance)
    return LossOptions(class_weights, options.hard_pixels, options.dice)


def build_train_step(
    config: ConfigDict, model: Segmenter, class_pixels: Sequence[int], mesh: Mesh | None = None
) -> TrainStep:
    """Build the training step.

    Args:
        config: a config whose automatic fields are resolved.
        model: the network.
        class_pixels: the number of training pixels of each class.
        mesh: a mesh with one axis, "batch". The default has all devices.

    Returns:
        A step for the loader's crops, which are already resized by `model.scale` and mapped to
        the intensity range 0 to 255.
    """
    return TrainStep(
        model.clone_for_rescaled_images().clone(scale=1.0),
        build_optimizer(config, model),
        config.seed,
        build_loss_options(config, class_pixels),
        config.train.accumulate,
        mesh,
        _resolve_configured_objective(config),
    )


def check_config(config: ConfigDict) -> None:
    """Raise `AttnsegError` for any invalid value, without reading data or weights.

    Args:
        config: a config whose automatic fields are resolved.
    """
    build_optimizer(config, build_model(**get_model_arguments(config, num_classes=2)))
    Augmentation.from_config(config)
    InferenceOptions.from_config(config.eval)
    require_positive(**{f"train.{name}": value for name, value in config.train.items()})
    build_loss_options(config, class_pixels=[1])
    _resolve_configured_objective(config)
    require_non_negative(**{"data.workers": config.data.workers})
    require(0 <= config.seed < 2**32, f"seed is {config.seed}; it must be from 0 to {2**32 - 1}.")
    device_batch_size, remainder = divmod(config.train.batch_size, jax.device_count())
    require(
        remainder == 0,
        f"train.batch_size is {config.train.batch_size}; it must be a multiple of the device "
        f"count, {jax.device_count()}. Change it, or select devices with CUDA_VISIBLE_DEVICES.",
    )
    require(
        device_batch_size % config.train.accumulate == 0,
        f"train.accumulate is {config.train.accumulate}; it must divide the batch size per "
        f"device, {device_batch_size}.",
    )


def _resolve_configured_objective(config: ConfigDict) -> ObjectiveFactory:
    return resolve_objective(config.loss.objective, config.loss.objective_options.to_dict())

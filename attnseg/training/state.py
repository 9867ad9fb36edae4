"""Creates the training state: from pretrained weights, another model, or a checkpoint."""

from typing import Any

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from attnseg.constants import count_input_channels
from attnseg.errors import require
from attnseg.models.factory import build_model, create, get_variable_shapes
from attnseg.models.input_bands import adapt_rgb_kernel, is_input_kernel
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.progress import report_phase, report_status
from attnseg.runtime.devices import get_replicated_sharding
from attnseg.runtime.distributed import put_on_devices
from attnseg.storage.artifacts import Bundle, Run, open_artifact
from attnseg.storage.checkpoints import restore_checkpoint_item
from attnseg.training.step import TrainState

# Arrays or their shapes, by (collection, *layer path, name).
FlatVariables = dict[Any, Any]
LayerPaths = set[tuple[str, ...]]


def create_state(
    config: ConfigDict,
    model_arguments: dict[str, Any],
    classes: list[str],
    optimizer: optax.GradientTransformation,
) -> TrainState:
    """Create the state of step 0.

    Args:
        config: provides the seed, and the source of the initial weights.
        model_arguments: the arguments of `build_model`.
        classes: the class names, which decide whether a fine-tuned classifier is kept.
        optimizer: the optimizer whose state to initialize.

    Returns:
        The state, replicated on all devices.
    """
    source_path = config.model.start_from
    pretrained = not source_path and config.model.pretrained and config.model.weights
    sharding = get_replicated_sharding()
    _, variables = create(key=jax.random.key(config.seed), pretrained=pretrained, **model_arguments)
    if source_path:
        with report_phase("Loading the weights to fine-tune"):
            source = open_artifact(source_path)
            variables = transfer_weights(variables, model_arguments, classes, source)
    with report_phase("Initializing the optimizer"):
        variables = put_on_devices(variables, sharding)
        optimizer_state = jax.jit(optimizer.init, out_shardings=sharding)(variables["params"])
    return TrainState(variables, optimizer_state)


def restore_state(run: Run, shapes: TrainState) -> TrainState:
    """Read the latest checkpoint.

    Args:
        run: the run to resume.
        shapes: the expected state, with a `jax.ShapeDtypeStruct` for each array.

    Returns:
        The state, replicated on all devices.
    """
    sharding = get_replicated_sharding()
    with report_phase("Restoring the checkpoint"):
        return TrainState(
            restore_checkpoint_item(run, "latest", "variables", shapes.variables, sharding),
            restore_checkpoint_item(run, "latest", "optimizer", shapes.optimizer, sharding),
        )


def is_finite(state: TrainState) -> bool:
    """Test for NaN and infinity on the host, whose copy a following save reuses.

    Args:
        state: the training state.

    Returns:
        True if every value is finite.
    """
    return all(np.isfinite(leaf).all() for leaf in jax.device_get(jax.tree.leaves(state)))


def transfer_weights(
    initial_variables: Variables,
    model_arguments: dict[str, Any],
    classes: list[str],
    source: Run | Bundle,
) -> Variables:
    """Copy every matching layer from a trained model. The backbones must match exactly.

    Args:
        initial_variables: the new model's random variables.
        model_arguments: the new model's arguments to `build_model`.
        classes: its class names. If the source's differ, even in order, classifiers are reset.
        source: the model to fine-tune.

    Returns:
        Variables of the new model. Each layer comes entirely from `source`, or is unchanged.
    """
    metadata = source.read_metadata()
    initial_weights = flatten_dict(initial_variables)
    source_weights = _read_adapted_weights(source, build_model(**model_arguments))
    layers = {path[1:-1] for path in initial_weights}
    mismatched_layers = _find_mismatched_layers(initial_weights, source_weights)
    require(
        not any(layer[0] == "backbone" for layer in mismatched_layers),
        f"{source.directory} has another backbone: {metadata.model['head']} on "
        f"{metadata.model['backbone']}. Set the model fields to match, or clear "
        "`model.start_from`.",
    )
    reset_layers = mismatched_layers & layers
    if metadata.classes != classes:
        # The classifiers are the layers whose shapes depend on the number of classes.
        probe_arguments: dict[str, Any] = model_arguments | {"num_classes": len(classes) + 1}
        probe_shapes = flatten_dict(get_variable_shapes(build_model(**probe_arguments)))
        reset_layers |= _find_mismatched_layers(initial_weights, probe_shapes) & layers

    report_status(f"Fine-tuning {source.directory}: {source.describe_weights()}")
    report_status(f"Loaded: {len(layers - reset_layers)} layers")
    report_status(f"Reset: {_format_layers(reset_layers)}")
    report_status(f"Unused: {_format_layers(mismatched_layers - layers)}")
    return unflatten_dict(
        {
            path: array if path[1:-1] in reset_layers else source_weights[path]
            for path, array in initial_weights.items()
        }
    ) | {name: {} for name, collection in initial_variables.items() if not collection}


def _read_adapted_weights(source: Run | Bundle, model: Segmenter) -> FlatVariables:
    """Return the variables of `source`, with input kernels adapted to the bands of `model`."""
    image_format = model.image_format
    source_format = source.read_metadata().image_format
    source_channel_count = count_input_channels(source_format.channel_count)
    channel_count = count_input_channels(image_format.channel_count)
    require(
        source_channel_count in (3, channel_count),
        f"{source.directory} takes {source_format.describe()}, but the images have "
        f"{image_format.describe()}. Start from a model of RGB or of {image_format.channel_count} "
        "bands, or clear `model.start_from`.",
    )
    weights = flatten_dict(source.read_variables())
    if source_channel_count != channel_count:
        for path in [
            path for path in weights if is_input_kernel(path[1:], model.get_backbone_spec())
        ]:
            weights[path] = adapt_rgb_kernel(weights[path], channel_count)
    return weights


def _find_mismatched_layers(first: FlatVariables, second: FlatVariables) -> LayerPaths:
    """Return the layers with a variable that only one argument has, or whose shapes differ."""
    first_shapes = {(path, leaf.shape) for path, leaf in first.items()}
    second_shapes = {(path, leaf.shape) for path, leaf in second.items()}
    return {path[1:-1] for path, _ in first_shapes ^ second_shapes}


def _format_layers(layers: LayerPaths) -> str:
    return ", ".join(sorted("/".join(layer) for layer in layers)) or "nothing"

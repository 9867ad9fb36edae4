"""The training step, compiled once for all devices of the mesh."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from attnseg.errors import require
from attnseg.labels import get_label_dtype
from attnseg.losses import DEFAULT_LOSS_OPTIONS, LossOptions, Scalar
from attnseg.models.factory import get_variable_shapes
from attnseg.models.segmenter import Segmenter, Variables
from attnseg.runtime.devices import PlatformJit, make_mesh
from attnseg.training.objectives import (
    Batch,
    Metrics,
    Objective,
    ObjectiveFactory,
    make_supervised_objective,
)


class TrainState(NamedTuple):
    """The arrays that training updates, which are also the items of a checkpoint."""

    variables: Variables  # The model's parameters and batch statistics.
    optimizer: optax.OptState


class TrainStep:
    """A data-parallel, jitted `train_step`.

    Attributes:
        optimizer: the optax transformation, which also initializes `TrainState.optimizer`.
    """

    def __init__(
        self,
        model: Segmenter,
        optimizer: optax.GradientTransformation,
        seed: int,
        loss_options: LossOptions = DEFAULT_LOSS_OPTIONS,
        microbatch_count: int = 1,
        mesh: Mesh | None = None,
        make_objective: ObjectiveFactory = make_supervised_objective,
    ) -> None:
        """Prepare the step, which is compiled on its first call.

        Args:
            model: the network.
            optimizer: the optax transformation.
            seed: the seed of the dropout keys, in `[0, 2**32)`.
            loss_options: passed to `make_objective`.
            microbatch_count: the number of microbatches over which gradients are accumulated.
            mesh: a mesh with one axis, "batch". The default has all devices.
            make_objective: takes `(model, loss_options)` and returns the objective.
        """
        mesh = make_mesh() if mesh is None else mesh
        objective = make_objective(model, loss_options)
        require(
            callable(objective),
            f"The function in `loss.objective` returned {objective!r:.100}; expected a function "
            "of (params, batch_stats, batch, key).",
        )
        self.optimizer = optimizer
        self._model = model
        self._seed = np.uint32(seed)
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._batch_sharding = NamedSharding(mesh, PartitionSpec("batch"))
        self._jitted_step = PlatformJit(
            partial(
                train_step, model, optimizer, loss_options, microbatch_count, objective=objective
            ),
            in_shardings=(self._replicated, self._batch_sharding, *[self._replicated] * 2),
            out_shardings=self._replicated,
            donate_argnums=0,
        )

    def __call__(self, state: TrainState, batch: Batch, index: int) -> tuple[TrainState, Metrics]:
        """Run `train_step`. The arrays of `state` are donated, so they are invalid afterwards."""
        return self._jitted_step(state, batch, self._seed, np.uint32(index))

    @cached_property
    def state_shapes(self) -> TrainState:
        """The training state, with a `jax.ShapeDtypeStruct` for each array."""
        variables = get_variable_shapes(self._model)
        return TrainState(variables, jax.eval_shape(self.optimizer.init, variables["params"]))

    def lower(self, label_shape: tuple[int, ...]) -> jax.stages.Lowered:
        """Trace and lower the step, without allocating any array.

        Args:
            label_shape: `(N, H, W)`, the batch size over all devices and the crop size.

        Returns:
            The program that a call runs for such a batch.
        """
        make_spec = partial(jax.ShapeDtypeStruct, sharding=self._batch_sharding)
        image_spec = self._model.make_image_spec(*label_shape)
        batch = {
            "image": make_spec(image_spec.shape, image_spec.dtype),
            "label": make_spec(label_shape, get_label_dtype(self._model.head.num_classes)),
            "size": make_spec((label_shape[0], 2), np.int32),
        }
        state = jax.tree.map(lambda leaf: leaf.update(sharding=self._replicated), self.state_shapes)
        return self._jitted_step.lower(state, batch, self._seed, np.uint32(0))


def train_step(
    model: Segmenter,
    optimizer: optax.GradientTransformation,
    loss_options: LossOptions,
    microbatch_count: int,
    state: TrainState,
    batch: Batch,
    seed: jax.Array,
    index: jax.Array,
    *,
    objective: Objective | None = None,
) -> tuple[TrainState, Metrics]:
    """Compute the gradient on one batch, and apply the optimizer's update.

    Args:
        model: the network.
        optimizer: the optax transformation.
        loss_options: the options of the default objective.
        microbatch_count: the number of microbatches over which gradients are accumulated.
        state: the state before the step.
        batch: "image" `[N, H, W, C]`, "label" `[N, H, W]` and the unpadded "size" `[N, 2]`.
        seed: the run's seed, a scalar.
        index: the number of earlier steps, a scalar. With `seed`, it determines the PRNG key.
        objective: the function to minimize. The default is the supervised objective.

    Returns:
        The new state, and the objective's metrics with its loss as "total".
    """
    objective = objective or make_supervised_objective(model, loss_options)
    params = state.variables["params"]
    key = jax.random.fold_in(jax.random.key(seed), index)
    compute_gradients = jax.grad(partial(_evaluate_objective, model, objective), has_aux=True)
    if microbatch_count > 1:
        compute_gradients = partial(_accumulate_gradients, compute_gradients, microbatch_count)
    gradients, (metrics, batch_stats) = compute_gradients(
        params, state.variables["batch_stats"], batch, key
    )
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, params)
    variables = {"params": optax.apply_updates(params, updates), "batch_stats": batch_stats}
    return TrainState(variables, optimizer_state), metrics


def _evaluate_objective(
    model: Segmenter,
    objective: Objective,
    params: Any,
    batch_stats: Any,
    batch: Batch,
    key: jax.Array,
) -> tuple[Scalar, tuple[Metrics, Any]]:
    """Call `objective`, check its result, and return it in the form that `jax.grad` expects."""
    # A custom objective may use a frozen parameter outside the model, as in a weight penalty.
    params = model.stop_frozen_gradients({"params": params})["params"]
    result = objective(params, batch_stats, batch, key)
    require(
        isinstance(result, tuple) and len(result) == 3 and isinstance(result[1], dict),
        "`loss.objective` must return (loss, metrics, batch_stats), where metrics is a dict.",
    )
    loss, metrics, new_batch_stats = result
    metrics = {**metrics, "total": loss}
    for name, value in metrics.items():
        require(
            jnp.isscalar(value),
            f"`loss.objective` returned {value!r:.100} as loss/{name}; expected a scalar.",
        )
    expected_structure: object = jax.tree.structure(batch_stats)
    require(
        expected_structure == jax.tree.structure(new_batch_stats),
        "The batch_stats that `loss.objective` returns must have the structure of its argument.",
    )
    return loss, (metrics, new_batch_stats)


def _accumulate_gradients(
    compute_gradients: Callable[..., Any],
    microbatch_count: int,
    params: Any,
    batch_stats: Any,
    batch: Batch,
    key: jax.Array,
) -> tuple[Any, tuple[Metrics, Any]]:
    """Average the gradients and metrics over microbatches, which update `batch_stats` in turn."""

    def add_microbatch(carry: Any, inputs: Any) -> tuple[Any, Metrics]:
        mean_gradients, batch_stats = carry
        gradients, (metrics, batch_stats) = compute_gradients(params, batch_stats, *inputs)
        mean_gradients = optax.tree.add_scale(mean_gradients, 1 / microbatch_count, gradients)
        return (mean_gradients, batch_stats), metrics

    def split_microbatches(array: jax.Array) -> jax.Array:
        """Take every `microbatch_count`-th image, so that each image stays on its device."""
        return array.reshape(-1, microbatch_count, *array.shape[1:]).swapaxes(0, 1)

    microbatches = jax.tree.map(split_microbatches, batch)
    initial_carry = (optax.tree.zeros_like(params), batch_stats)
    keys = jax.random.split(key, microbatch_count)
    (gradients, batch_stats), metrics = jax.lax.scan(
        add_microbatch, initial_carry, (microbatches, keys)
    )
    return gradients, (jax.tree.map(jnp.mean, metrics), batch_stats)

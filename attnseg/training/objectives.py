"""Training objectives: the scalar that a training step minimizes.

`loss.objective` selects a factory, by its name in `OBJECTIVES` or as "module:function". It is
called once, as `factory(model, loss_options, **config.loss.objective_options)`, and returns

    objective(params, batch_stats, batch, key) -> (loss, metrics, batch_stats)

The objective is traced by `jax.jit` and differentiated with respect to `params`. With gradient
accumulation it is called once for each microbatch.

- `model` does not resize `batch["image"]`: the loader has already applied `model.scale`.
- `batch` has "image" `[N, H, W, C]`, "label" `[N, H, W]` and "size" `[N, 2]`, the unpadded size of
  each crop. Padding has the ignore index as its label.
- `key` is a PRNG key that depends on the seed, the step and the microbatch.
- `metrics` is a dict of scalars, each logged as "loss/<name>". The loss is logged as "loss/total".
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax

from attnseg.errors import AttnsegError, require
from attnseg.inference.functional import compute_training_outputs
from attnseg.losses import LossOptions, Scalar, compute_total_loss
from attnseg.models.segmenter import Segmenter

Batch = dict[str, Any]
Metrics = dict[str, Scalar]
Objective = Callable[[Any, Any, Batch, jax.Array], tuple[Scalar, Metrics, Any]]
ObjectiveFactory = Callable[..., Objective]


def make_supervised_objective(model: Segmenter, loss_options: LossOptions) -> Objective:
    """Make the default objective: the weighted sum of the losses of the head's outputs.

    Args:
        model: the network.
        loss_options: the class weights, the OHEM fraction and the weight of the Dice loss.

    Returns:
        The objective. Its metrics are the unweighted loss terms.
    """

    def compute_loss(
        params: Any, batch_stats: Any, batch: Batch, key: jax.Array
    ) -> tuple[Scalar, Metrics, Any]:
        variables = {"params": params, "batch_stats": batch_stats}
        # The losses upsample the logits themselves, which saves memory.
        (_, logits), batch_stats = compute_training_outputs(
            model, variables, batch["image"], key, "compute_coarse_logits"
        )
        loss, loss_terms = compute_total_loss(
            model.head, logits, batch["label"], batch["size"], loss_options
        )
        return loss, loss_terms, batch_stats

    return compute_loss


OBJECTIVES: dict[str, ObjectiveFactory] = {"supervised": make_supervised_objective}


def resolve_objective(name: str, options: Mapping[str, Any]) -> ObjectiveFactory:
    """Look up or import an objective's factory, and check its options without calling it.

    Args:
        name: a key of `OBJECTIVES`, or "module:function".
        options: the factory's keyword arguments.

    Returns:
        A function of `(model, loss_options)` that returns the objective.
    """
    factory = _import_factory(name) if ":" in name else OBJECTIVES.get(name)
    if factory is None:
        raise AttnsegError(
            f"`loss.objective` is {name!r}; expected {', '.join(OBJECTIVES)}, or the "
            '"module:function" of a custom objective.'
        )
    signature = inspect.signature(factory)
    try:
        signature.bind(None, None, **options)
    except TypeError as error:
        raise AttnsegError(
            f"Cannot call the objective {name} with a model, the loss options and "
            f"loss.objective_options {dict(options)}: {error}. Its parameters are "
            f"({', '.join(signature.parameters)})."
        ) from None
    return partial(factory, **options)


def _import_factory(name: str) -> ObjectiveFactory:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise AttnsegError(
            f"Cannot import the objective {name} ({error}). Check `loss.objective`, and put the "
            "module's directory on PYTHONPATH."
        ) from None
    require(callable(factory), f"`loss.objective` is {name}, which is not a function.")
    return factory

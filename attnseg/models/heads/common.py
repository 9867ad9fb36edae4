"""The classifier and the option checks that several heads share."""

from collections.abc import Collection
from functools import partial
from typing import Any

import flax.linen as nn

from attnseg.errors import require
from attnseg.models.layers import Context, Conv
from attnseg.ops import FeatureDict, FeatureMap

# A classifier applied directly to a backbone's many unnormalized channels diverges at the learning
# rate of the other heads. Scaling its logits by this factor lowers its effective learning rate.
LOGIT_SCALE = 0.5


class Classifier(nn.Module):
    """Channel dropout and a 1x1 convolution."""

    num_classes: int
    dropout: float  # The probability of dropping a channel.

    @nn.compact
    def __call__(self, x: FeatureMap, ctx: Context) -> FeatureMap:
        require(0 <= self.dropout < 1, f"dropout is {self.dropout}; expected 0 <= dropout < 1.")
        dropout = nn.Dropout(self.dropout, broadcast_dims=(1, 2), name="dropout")
        return Conv(self.num_classes, name="conv")(dropout(x, deterministic=not ctx.train), ctx)


def apply_classifiers(
    head: Any, ctx: Context, x: FeatureMap, **auxiliary_features: FeatureMap
) -> FeatureDict:
    """Add classifiers to the calling head, and apply them.

    Args:
        head: the head, which has the fields `num_classes` and `dropout`.
        ctx: the context of the forward pass.
        x: the `[N, h, w, C]` features for the prediction.
        **auxiliary_features: the features for each auxiliary output, used if `ctx.auxiliary`.

    Returns:
        `[N, h, w, K]` logits, under "out" and the names of the auxiliary outputs.
    """
    make_classifier = partial(Classifier, head.num_classes, head.dropout)
    logits = {"out": make_classifier(name="classifier")(x, ctx)}
    if ctx.auxiliary:
        for name, features in auxiliary_features.items():
            logits[name] = make_classifier(name=name)(features, ctx)
    return logits


def require_dilation_rates(rates: Collection[int]) -> None:
    """Raise `AttnsegError` unless there is at least one rate, and all are positive.

    Args:
        rates: a head's `rates` option.
    """
    require(rates and min(rates) > 0, f"rates is {rates}; expected one or more dilations above 0.")

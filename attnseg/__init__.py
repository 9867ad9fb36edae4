"""Semantic segmentation with attention networks, in JAX and Flax."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnseg.errors import AttnsegError as AttnsegError

if TYPE_CHECKING:
    from attnseg.data.image_io import read_image as read_image
    from attnseg.evaluation.metrics import confusion_matrix as confusion_matrix
    from attnseg.evaluation.metrics import mean_iou as mean_iou
    from attnseg.evaluation.scores import Scores as Scores
    from attnseg.image_format import ImageFormat as ImageFormat
    from attnseg.inference.functional import apply as apply
    from attnseg.inference.functional import apply_tiled as apply_tiled
    from attnseg.inference.functional import apply_training as apply_training
    from attnseg.inference.functional import attention_maps as attention_maps
    from attnseg.inference.functional import features as features
    from attnseg.inference.loading import load as load
    from attnseg.inference.loading import load_legend as load_legend
    from attnseg.inference.options import InferenceOptions as InferenceOptions
    from attnseg.inference.predictor import Predictor as Predictor
    from attnseg.losses import border_targets as border_targets
    from attnseg.losses import cross_entropy as cross_entropy
    from attnseg.losses import dice_loss as dice_loss
    from attnseg.losses import focal_loss as focal_loss
    from attnseg.models.factory import create as create
    from attnseg.models.features import TokenGrid as TokenGrid
    from attnseg.models.heads.apam import AdaptivePositionAttention as AdaptivePositionAttention
    from attnseg.models.heads.apam import GlobalAttentionUpsampling as GlobalAttentionUpsampling
    from attnseg.models.heads.dafe import PositionAttention as PositionAttention
    from attnseg.models.heads.dfn import ChannelAttention as ChannelAttention
    from attnseg.models.layers import Context as Context
    from attnseg.models.layers import Conv as Conv
    from attnseg.models.layers import ConvBN as ConvBN
    from attnseg.models.segmenter import Segmenter as Segmenter
    from attnseg.ops.attention import attend as attend
    from attnseg.workflows.check import check as check
    from attnseg.workflows.config import load_config as load_config
    from attnseg.workflows.evaluate import evaluate as evaluate
    from attnseg.workflows.export import export as export
    from attnseg.workflows.export import save as save
    from attnseg.workflows.predict import predict as predict
    from attnseg.workflows.train import train as train

__version__ = "0.1.0"

# These are imported on first use, so that `import attnseg` and `attnseg --help` do not import JAX.
_NAMES_BY_MODULE = {
    "data.image_io": ["read_image"],
    "evaluation.metrics": ["confusion_matrix", "mean_iou"],
    "evaluation.scores": ["Scores"],
    "image_format": ["ImageFormat"],
    "inference.functional": [
        "apply",
        "apply_tiled",
        "apply_training",
        "attention_maps",
        "features",
    ],
    "inference.loading": ["load", "load_legend"],
    "inference.options": ["InferenceOptions"],
    "inference.predictor": ["Predictor"],
    "losses": ["border_targets", "cross_entropy", "dice_loss", "focal_loss"],
    "models.features": ["TokenGrid"],
    "models.factory": ["create"],
    "models.heads.apam": ["AdaptivePositionAttention", "GlobalAttentionUpsampling"],
    "models.heads.dafe": ["PositionAttention"],
    "models.heads.dfn": ["ChannelAttention"],
    "models.layers": ["Context", "Conv", "ConvBN"],
    "models.segmenter": ["Segmenter"],
    "ops.attention": ["attend"],
    "workflows.check": ["check"],
    "workflows.config": ["load_config"],
    "workflows.evaluate": ["evaluate"],
    "workflows.export": ["export", "save"],
    "workflows.predict": ["predict"],
    "workflows.train": ["train"],
}
_MODULES_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
if not TYPE_CHECKING:
    __all__ = ["AttnsegError", *_MODULES_BY_NAME]


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'attnseg' has no attribute {name!r}")
    return getattr(import_module(f"attnseg.{_MODULES_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULES_BY_NAME]

"""The head registry. A new head is one file and one entry in `HEADS`.

A head is a linen module with a field `num_classes`. It is called as `(features, ctx)`, and returns
named logits at any stride. "out" is the prediction. If `ctx.auxiliary` is set, outputs named
"aux*" get a cross-entropy loss weighted by the head's `aux_weight`, and outputs named "border*" a
focal loss weighted by its `border_weight`.

A head may also define:

- `input_features`: the names of the backbone outputs that it reads (see `models/features.py`). The
  default is `stage1` to `stage4`.
- `fallback_features`: the names to read instead if the backbone lacks one of those.
- `output_stride`: its default output stride, if that is not 16.
- `make_backbone()` and `backbone_name`: its own encoder, which replaces `model.backbone`.
"""

from typing import Any

from attnseg.errors import require, require_choice
from attnseg.models.custom_modules import (
    format_reference,
    get_field_defaults,
    import_module_class,
    is_custom_reference,
)
from attnseg.models.heads.apam import APAM
from attnseg.models.heads.dafe import DAFE
from attnseg.models.heads.danet import DANet
from attnseg.models.heads.deeplabv2 import DeepLabV2
from attnseg.models.heads.deeplabv3plus import DeepLabV3Plus
from attnseg.models.heads.denseaspp import DenseASPP
from attnseg.models.heads.dfn import DFN
from attnseg.models.heads.fcn import FCN
from attnseg.models.heads.linear import Linear
from attnseg.models.heads.mha import MHA
from attnseg.models.heads.psp import PSP
from attnseg.models.heads.segnet import SegNet
from attnseg.models.heads.sge import SGE
from attnseg.models.heads.unet import UNet

HEADS: dict[str, Any] = {
    "apam": APAM,
    "dafe": DAFE,
    "danet": DANet,
    "deeplabv2": DeepLabV2,
    "deeplabv3plus": DeepLabV3Plus,
    "denseaspp": DenseASPP,
    "dfn": DFN,
    "fcn": FCN,
    "linear": Linear,
    "mha": MHA,
    "psp": PSP,
    "segnet": SegNet,
    "sge": SGE,
    "unet": UNet,
}


def get_head_class(head: str | type) -> Any:
    """Look up a registered head, or import a user's class.

    Args:
        head: a key of `HEADS`, a linen module class, or "module:Class".

    Returns:
        The module class.
    """
    if not is_custom_reference(head):
        require_choice("head", head, HEADS)
        return HEADS[str(head)]
    head_class = import_module_class("head", head)
    require(
        "num_classes" in get_field_defaults(head_class),
        f"The head {format_reference(head)} must have a field num_classes.",
    )
    return head_class


def get_default_output_stride(head: str | type) -> int:
    """Look up the output stride that a head was published with.

    Args:
        head: a key of `HEADS`, a linen module class, or "module:Class".

    Returns:
        Its `output_stride`, or 16 if it defines none.
    """
    return getattr(get_head_class(head), "output_stride", 16)

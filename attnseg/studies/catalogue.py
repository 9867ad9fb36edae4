"""Defines the studies: the models that each compares, and the results that the papers report.

The APAM paper is Chen, Zhao and Chen 2021. The DAFE paper is Zhao, Yu and Rong 2020. A "quoted"
value is copied from a paper, not measured by attnseg.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Overrides = dict[str, Any]  # Config values by dotted field name.


class QuotedClassIou(NamedTuple):
    """A paper's table of per-class IoU."""

    row_names: tuple[str, ...]
    iou: dict[str, tuple[float, ...]]  # In percent, by class name and in the order of `row_names`.


class Row(NamedTuple):
    """One model of a study."""

    name: str
    overrides: Overrides | None  # None for a model that attnseg does not implement.
    quoted_miou: float | None = None  # The paper's result, in percent.
    baseline: str = ""  # The row to compare with, if it is not the study's baseline.
    note: str = ""
    quoted_costs: tuple[float, float, float] | None = None  # GMACs, 10^6 parameters, GB of memory.


class Study(NamedTuple):
    """Models that are trained and evaluated under one protocol."""

    title: str
    recipe: str  # The name of the built-in config that is used by default.
    rows: list[Row]
    baseline: str  # The name of the row that the others are compared with.
    citation: str = ""  # The source of the quoted figures.
    recipe_overrides: Mapping[str, Any] = {}  # Not applied to a config that replaces `recipe`.
    quoted_class_iou: QuotedClassIou | None = None

    @property
    def has_costs(self) -> bool:
        """Return whether the study has a table of inference costs."""
        return any(row.quoted_costs for row in self.rows)


# From Tables 5 and 6 of the APAM paper. Table 5 omits the background class.
_QUOTED_VOC_IOU = QuotedClassIou(
    ("FCN", "DeepLab v2", "DPN", "DeepLab v3+", "PSP", "ResNet-38", "EncNet", "APAM"),
    {
        "aeroplane": (82.4, 84.4, 87.7, 88.0, 87.4, 94.4, 94.1, 91.6),
        "bicycle": (47.4, 54.5, 59.4, 56.3, 56.3, 72.9, 69.2, 57.9),
        "bird": (81.2, 81.5, 78.4, 86.3, 85.7, 94.9, 96.3, 90.0),
        "boat": (68.6, 63.6, 64.9, 69.4, 79.4, 68.8, 76.7, 85.5),
        "bottle": (75.3, 65.9, 70.3, 72.2, 73.8, 78.4, 86.2, 82.5),
        "bus": (81.3, 85.1, 89.3, 90.3, 92.3, 90.6, 96.3, 95.0),
        "car": (79.9, 79.1, 83.5, 85.7, 87.3, 90.0, 90.7, 90.8),
        "cat": (81.6, 83.4, 86.1, 89.6, 92.3, 92.1, 94.2, 94.0),
        "chair": (33.7, 30.7, 31.7, 28.9, 53.3, 40.1, 38.8, 53.8),
        "cow": (68.4, 74.1, 79.9, 85.9, 90.4, 90.4, 90.7, 93.7),
        "diningtable": (52.3, 59.8, 62.6, 59.3, 75.2, 71.7, 73.3, 78.0),
        "dog": (76.4, 79.0, 81.9, 84.2, 87.3, 89.9, 90.0, 93.0),
        "horse": (64.9, 76.1, 80.0, 80.2, 85.9, 93.7, 92.5, 91.4),
        "motorbike": (73.4, 83.2, 83.5, 84.2, 83.8, 91.0, 88.8, 87.1),
        "person": (81.2, 80.8, 82.3, 82.8, 84.5, 89.1, 87.9, 88.2),
        "pottedplant": (56.7, 59.7, 60.5, 56.0, 68.1, 71.3, 68.7, 74.1),
        "sheep": (69.7, 82.2, 83.2, 78.5, 87.0, 90.7, 92.6, 91.3),
        "sofa": (50.9, 50.4, 53.4, 51.6, 73.0, 61.3, 59.0, 75.8),
        "train": (78.5, 73.1, 77.9, 84.5, 91.1, 87.7, 86.4, 92.8),
        "tvmonitor": (70.1, 63.7, 65.0, 69.6, 71.5, 78.1, 73.4, 80.6),
    },
)
_QUOTED_CITYSCAPES_IOU = QuotedClassIou(
    ("FCN", "PSP", "DenseASPP", "DANet", "APAM"),
    {
        "road": (95.1, 96.4, 97.3, 97.2, 97.4),
        "sidewalk": (67.8, 74.4, 78.1, 77.8, 79.4),
        "building": (88.5, 89.1, 89.5, 89.8, 90.0),
        "wall": (50.5, 52.9, 56.0, 56.1, 57.0),
        "fence": (44.6, 47.9, 48.5, 48.6, 51.1),
        "pole": (35.6, 39.9, 40.3, 40.8, 43.5),
        "traffic light": (47.0, 51.9, 52.8, 53.0, 53.4),
        "traffic sign": (60.4, 62.4, 65.3, 65.2, 66.5),
        "vegetation": (88.6, 89.4, 89.6, 89.7, 89.8),
        "terrain": (55.6, 57.6, 60.5, 60.7, 60.9),
        "sky": (91.4, 92.0, 92.3, 92.4, 92.7),
        "person": (68.8, 70.4, 71.4, 71.9, 72.8),
        "rider": (47.9, 49.9, 52.0, 52.2, 53.4),
        "car": (90.3, 91.4, 92.1, 92.4, 92.4),
        "truck": (73.8, 73.9, 83.0, 82.8, 79.3),
        "bus": (73.6, 75.8, 80.2, 79.4, 81.9),
        "train": (62.8, 66.4, 70.4, 70.8, 74.3),
        "motorcycle": (51.7, 55.0, 58.4, 58.9, 58.6),
        "bicycle": (63.1, 63.6, 65.5, 65.8, 66.6),
    },
)

_APAM_PAPER = "Chen, Zhao and Chen 2021"
_APAM_PAPER_ON_VOC = f"{_APAM_PAPER}, on VOC 2012 val"

_UNDILATED = {"model.output_stride": 32}
# The DAFE architecture as published. By default, the config enables these three options.
_DAFE_PAPER_OPTIONS = {"normalised": False, "scaled": False, "add_low": False}
_WITHOUT_ATTENTION = {"position_attention": False}
_WITHOUT_PYRAMID_OR_ATTENTION = {"pyramid": False, "position_attention": False}
# U-Net and SegNet have their own encoders, so their rows reset the recipe's backbone settings.
_BACKBONE_DEFAULTS = {
    "optimizer.layer_decay": 1.0,
    "model.frozen": "nothing",
    "model.rematerialise": False,
    "model.start_from": "",
}


def _select_head(name: str, **options: Any) -> Overrides:
    """Return the overrides that select the head `name` and set its options."""
    return {"model.head": name} | {f"model.{name}.{key}": value for key, value in options.items()}


def _select_dafe(**options: Any) -> Overrides:
    """Return the overrides for DAFE as published, except for `options`."""
    return _select_head("dafe", **_DAFE_PAPER_OPTIONS | options) | _UNDILATED


_APAM = _select_head("apam")
_DANET = _select_head("danet")
_DEEPLAB_V2 = _select_head("deeplabv2")
_FCN = _select_head("fcn")
_PSP = _select_head("psp")
_SEGNET = _select_head("segnet") | _BACKBONE_DEFAULTS
_UNET = _select_head("unet") | _BACKBONE_DEFAULTS | {"model.pretrained": False}

_UNET_NOTE = "U-Net encoder, randomly initialized"
_SEGNET_NOTE = "VGG-16 encoder, never frozen"
_NO_AUXILIARY_LOSS_NOTE = "no auxiliary loss"

_TABLE1 = Study(
    title="Number of APAM bases, without GAU (Table 1 of the APAM paper)",
    recipe="voc_apam_r101",
    rows=[
        Row("FCN", _FCN, 69.8),
        Row("36 bases", _select_head("apam", gau="off", bases=6), 83.3),
        Row("49 bases", _select_head("apam", gau="off", bases=7), 83.4, baseline="36 bases"),
        Row("64 bases", _select_head("apam", gau="off", bases=8), 83.5, baseline="36 bases"),
        Row("81 bases", _select_head("apam", gau="off", bases=9), 83.6, baseline="36 bases"),
        Row("100 bases", _select_head("apam", gau="off", bases=10), 83.6, baseline="36 bases"),
    ],
    baseline="FCN",
    citation=f"{_APAM_PAPER_ON_VOC} with ResNet-101",
)
_TABLE2 = Study(
    title="Attention modules, without GAU (Table 2 of the APAM paper)",
    recipe="voc_apam_r101",
    rows=[
        Row("FCN", _FCN, note=_NO_AUXILIARY_LOSS_NOTE),
        Row("MHA", _select_head("mha"), 59.95),
        Row("SGE", _select_head("sge"), 58.90),
        Row("PAM", _select_head("danet", branches="pam"), 70.71, note=_NO_AUXILIARY_LOSS_NOTE),
        Row("CAM", _select_head("danet", branches="cam"), 70.53, note=_NO_AUXILIARY_LOSS_NOTE),
        Row("APAM, average", _select_head("apam", gau="off", bases=8, pooling="average"), 70.99),
        Row("APAM, max", _select_head("apam", gau="off", bases=8, pooling="max"), 69.93),
    ],
    baseline="APAM, average",
    citation=f"{_APAM_PAPER_ON_VOC} with ResNet-50",
    recipe_overrides={"model.backbone": "resnet50"},
)
_TABLE3 = Study(
    title="Variants of global attention upsampling, GAU (Table 3 of the APAM paper)",
    recipe="voc_apam_r101",
    rows=[
        Row("No GAU", _select_head("apam", gau="off"), 83.6),
        Row("F1, concat", _select_head("apam", gau="F1", fusion="concat"), 84.6),
        Row("F2, concat", _select_head("apam", gau="F2", fusion="concat"), 83.2),
        Row("F3, concat", _select_head("apam", gau="F3", fusion="concat"), 83.3),
        Row(
            "F4, concat", _select_head("apam", gau="F4", fusion="concat"), 81.4, baseline="F4, sum"
        ),
        Row("F4, sum", _select_head("apam", gau="F4", fusion="sum"), 84.5),
        Row("F5, sum", _select_head("apam", gau="F5", fusion="sum"), 84.9),
        Row("F6, sum", _select_head("apam", gau="F6", fusion="sum"), 84.9),
    ],
    baseline="F5, sum",
    citation=f"{_APAM_PAPER_ON_VOC} with ResNet-101",
)
_TABLE4 = Study(
    title="Accuracy and inference cost (Table 4 of the APAM paper)",
    recipe="voc_apam_r101",
    rows=[
        Row("FCN", _FCN, 69.8, quoted_costs=(216.0, 54.0, 7.7)),
        Row("U-Net", _UNET, 70.8, note=_UNET_NOTE, quoted_costs=(262.2, 34.5, 8.7)),
        Row("SegNet", _SEGNET, 71.1, note=_SEGNET_NOTE, quoted_costs=(244.6, 32.4, 8.9)),
        Row("DeepLab v2", _DEEPLAB_V2, 71.6, quoted_costs=(251.7, 44.6, 8.0)),
        Row("PSP", _PSP, 80.9, quoted_costs=(254.7, 67.6, 8.1)),
        Row("DANet", _DANET, 85.1, quoted_costs=(275.4, 68.5, 9.3)),
        Row("APAM", _APAM, 84.9, quoted_costs=(228.8, 67.7, 8.1)),
    ],
    baseline="APAM",
    citation=f"{_APAM_PAPER_ON_VOC} with ResNet-101 at 512x512",
)
_TABLE5 = Study(
    title="Per-class IoU on VOC (Table 5 of the APAM paper)",
    recipe="voc_apam_r101",
    rows=[
        Row("FCN", _FCN, 69.8),
        Row("DeepLab v2", _DEEPLAB_V2, 71.6),
        Row("DPN", None, 74.1),
        Row("DeepLab v3+", _select_head("deeplabv3plus"), 75.1),
        Row("PSP", _PSP, 80.9),
        Row("ResNet-38", None, 82.5),
        Row("EncNet", None, 82.9),
        Row("APAM", _APAM, 84.9),
    ],
    baseline="APAM",
    citation=_APAM_PAPER_ON_VOC,
    quoted_class_iou=_QUOTED_VOC_IOU,
)
_TABLE6 = Study(
    title="Per-class IoU on Cityscapes (Table 6 of the APAM paper)",
    recipe="cityscapes_apam_r101",
    rows=[
        Row("FCN", _FCN, 66.2),
        Row("PSP", _PSP, 68.4),
        Row("DenseASPP", _select_head("denseaspp"), 70.7),
        Row("DANet", _DANET, 70.8),
        Row("APAM", _APAM, 71.6),
    ],
    baseline="APAM",
    citation=f"{_APAM_PAPER}, on Cityscapes val",
    quoted_class_iou=_QUOTED_CITYSCAPES_IOU,
)
_DAFE_COMPARISON = Study(
    title="DAFE and other networks (Table 1 of the DAFE paper)",
    recipe="vocsbd_dafe_r101",
    rows=[
        Row("FCN", _FCN, 62.2, note="quoted on VGG-16"),
        Row("ParseNet", None, 69.6, note="quoted on VGG-16"),
        Row("PSP", _PSP, 85.4),
        Row("DeepLab v3", None, 85.7),
        Row("EncNet", None, 85.9),
        Row("DFN", _select_head("dfn", normalised=False) | _UNDILATED, 86.2),
        Row("ExFuse", None, 86.2),
        Row("SDN", None, 86.6, note="quoted on DenseNet-161"),
        Row("DIS", None, 86.8),
        Row("EMANet", None, 87.7),
        Row("DAFE", _select_dafe(), 88.4, note="quoted for images that were TRAINED ON"),
    ],
    baseline="DAFE",
    citation="Zhao, Yu and Rong 2020, on VOC 2012 with ResNet-101",
)
_DAFE_ABLATION = Study(
    title="Ablation from DFN to DAFE: pyramid pooling, then position attention",
    recipe="vocsbd_dafe_r101",
    rows=[
        Row(
            "DFN",
            _select_dafe(**_WITHOUT_PYRAMID_OR_ATTENTION),
            note="with DAFE's border loss weight",
        ),
        Row("DFN + pyramid", _select_dafe(**_WITHOUT_ATTENTION)),
        Row("DAFE", _select_dafe(), baseline="DFN + pyramid"),
        Row("DFN, no border", _select_dafe(**_WITHOUT_PYRAMID_OR_ATTENTION, border_weight=0.0)),
        Row(
            "DFN + pyramid, no border",
            _select_dafe(**_WITHOUT_ATTENTION, border_weight=0.0),
            baseline="DFN + pyramid",
        ),
        Row("DAFE, no border", _select_dafe(border_weight=0.0), baseline="DAFE"),
        Row(
            "DAFE, our changes",
            _select_dafe(**dict.fromkeys(_DAFE_PAPER_OPTIONS, True)),
            baseline="DAFE",
        ),
    ],
    baseline="DFN",
)
_HEADS = Study(
    title="Every head, with the config's options",
    recipe="demo",
    rows=[
        *(Row(name, _select_head(name)) for name in ("fcn", "apam", "psp", "danet", "sge", "mha")),
        *(Row(name, _select_head(name)) for name in ("deeplabv2", "deeplabv3plus", "denseaspp")),
        *(Row(name, _select_head(name) | _UNDILATED) for name in ("dfn", "dafe")),
        Row("linear", _select_head("linear")),
        Row("unet", _UNET, note=_UNET_NOTE),
        Row("segnet", _SEGNET, note=_SEGNET_NOTE),
    ],
    baseline="fcn",
    # 0 selects the default output stride. The demo's 32 is too coarse for a head without a decoder.
    recipe_overrides={"model.output_stride": 0, "train.steps": 300},
)

STUDIES = {
    "table1": _TABLE1,
    "table2": _TABLE2,
    "table3": _TABLE3,
    "table4": _TABLE4,
    "table5": _TABLE5,
    "table6": _TABLE6,
    "dafe_comparison": _DAFE_COMPARISON,
    "dafe_ablation": _DAFE_ABLATION,
    "heads": _HEADS,
}

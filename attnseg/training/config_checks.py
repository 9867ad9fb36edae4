"""Rejects config overrides that have no effect, and configs that freeze random weights."""

import logging
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from attnseg.errors import require
from attnseg.image_format import warn_once

logger = logging.getLogger(__name__)


class _Rule(NamedTuple):
    """A condition under which some fields have no effect."""

    fields: str  # Glob patterns, separated by spaces.
    is_ignored: Callable[[Any], object]  # The condition, as a function of the config.
    reason: str  # A format string over the config's sections.
    exempt_fields: str = ""  # Glob patterns of exceptions to `fields`.


def _get_encoder_name(config: ConfigDict) -> str:
    from attnseg.models.factory import get_backbone_name  # This imports JAX.

    return get_backbone_name(config.model.head, config.model.backbone)


def _head_has_own_encoder(config: ConfigDict) -> bool:
    return _get_encoder_name(config) != config.model.backbone


def _get_output_stride(config: ConfigDict) -> int:
    from attnseg.models.heads import get_default_output_stride  # This imports JAX.

    return config.model.output_stride or get_default_output_stride(config.model.head)


_ENCODER_REASON = "model.head is {model.head}, which has its own encoder"
_START_FROM_REASON = "model.start_from provides the weights"

# Some rules accept a field's default value, since an override to it may reset a recipe's value.
_RULES = (
    _Rule(
        "data.*",
        lambda config: config.data.name != "folder",
        "it applies only if data.name is folder, not {data.name}",
        exempt_fields="data.name data.root data.train_split data.val_split data.workers",
    ),
    _Rule(
        "augment.scale_range",
        lambda config: config.augment.scale_choices,
        "augment.scale_choices is {augment.scale_choices}, which replaces it",
    ),
    _Rule("model.backbone model.dilate_second", _head_has_own_encoder, _ENCODER_REASON),
    _Rule(
        "model.output_stride",
        lambda config: config.model.output_stride and _head_has_own_encoder(config),
        _ENCODER_REASON,
    ),
    _Rule(
        "model.deep_stem",
        lambda config: config.model.deep_stem and _head_has_own_encoder(config),
        _ENCODER_REASON,
    ),
    _Rule(
        "model.multi_grid",
        lambda config: config.model.multi_grid and _head_has_own_encoder(config),
        _ENCODER_REASON,
    ),
    _Rule(
        "model.patch_stride",
        lambda config: config.model.patch_stride != 14 and _head_has_own_encoder(config),
        _ENCODER_REASON,
    ),
    _Rule(
        "model.dilate_second",
        lambda config: config.model.backbone not in ("resnet18", "resnet34"),
        "it applies only to resnet18 and resnet34, not {model.backbone}",
    ),
    _Rule(
        "model.dilate_second",
        lambda config: _get_output_stride(config) == 32,
        "nothing is dilated at output stride 32",
    ),
    _Rule("model.weights", lambda config: config.model.start_from, _START_FROM_REASON),
    _Rule(
        "model.pretrained",
        lambda config: config.model.start_from and not config.model.pretrained,
        _START_FROM_REASON,
    ),
    _Rule("model.weights", lambda config: not config.model.pretrained, "model.pretrained is False"),
    _Rule(
        "model.rematerialise",
        lambda config: config.model.rematerialise and config.model.frozen == "backbone",
        "model.frozen is backbone, so the backbone has no gradient",
    ),
    _Rule(
        "optimizer.layer_decay",
        lambda config: config.optimizer.layer_decay != 1 and config.model.frozen == "backbone",
        "model.frozen is backbone, so the backbone is not trained",
    ),
    _Rule(
        "model.apam.low_stage model.apam.fusion",
        lambda config: config.model.apam.gau == "off",
        "model.apam.gau is off",
    ),
    _Rule(
        "model.apam.fusion",
        lambda config: config.model.apam.gau == "F6",
        "model.apam.gau is F6, whose gate has only one input",
    ),
    _Rule(
        "model.dafe.key_width model.dafe.scaled model.dafe.add_low",
        lambda config: not config.model.dafe.position_attention,
        "model.dafe.position_attention is False",
    ),
    _Rule(
        "model.dafe.border_width model.dfn.border_width",
        lambda config: not config.model[config.model.head].border_weight,
        "model.{model.head}.border_weight is 0",
    ),
    _Rule(
        "model.danet.key_width",
        lambda config: config.model.danet.branches == "cam",
        "model.danet.branches is cam, which has no keys",
    ),
    _Rule(
        "model.danet.aux_weight",
        lambda config: config.model.danet.branches != "both",
        "model.danet.branches is {model.danet.branches}, which has no auxiliary loss",
    ),
    _Rule("train.effort", lambda config: config.train.steps, "train.steps is {train.steps}, not 0"),
    _Rule("eval.overlap", lambda config: not config.eval.window, "eval.window is empty"),
)

# For each command that reads only part of the config: the fields it reads, and exceptions to them.
_PROFILED_FIELDS = "data.* model.* augment.crop"
_UNPROFILED_FIELDS = "data.workers model.weights model.start_from"
_COMMAND_FIELDS = {
    "check": ("data.* augment.* model.scale", "data.root data.workers"),
    "profile": (
        _PROFILED_FIELDS,
        f"{_UNPROFILED_FIELDS} model.rematerialise model.*.dropout model.*.aux_weight",
    ),
    "profile --target": (
        f"{_PROFILED_FIELDS} loss.* optimizer.* train.batch_size train.accumulate",
        _UNPROFILED_FIELDS,
    ),
}


def explain_ignored_field(config: ConfigDict, field: str) -> str | None:
    """Explain why a field has no effect, given the values of the other fields.

    Args:
        config: a complete config.
        field: a dotted field name.

    Returns:
        The reason why the field has no effect, or None if it has one.
    """
    if is_head_option(field) and field.split(".")[1] != config.model.head:
        return f"model.head is {config.model.head}"
    for rule in _RULES:
        if _is_selected(field, rule.fields, rule.exempt_fields) and rule.is_ignored(config):
            return rule.reason.format(**config)
    return None


def is_head_option(field: str) -> bool:
    """Test whether a field is in the section of a built-in head.

    Args:
        field: a dotted field name.

    Returns:
        True for a field such as "model.apam.width".
    """
    return _is_selected(field, "model.*.*", "model.*_options.*")


def check_overrides(config: ConfigDict, fields: Collection[str], is_resuming: bool = False) -> None:
    """Require that each overridden field has an effect.

    Args:
        config: the config, with the overrides applied.
        fields: the dotted names of the overridden fields.
        is_resuming: only warn, since a stored run must accept the overrides that it started with.
    """
    for field in fields:
        if reason := explain_ignored_field(config, field):
            report_ignored_field(field, reason, is_error=not is_resuming)


def report_ignored_field(field: str, reason: str, is_error: bool = True) -> None:
    """Raise `AttnsegError`, or log a warning, for an override that has no effect.

    Args:
        field: the dotted field name.
        reason: a clause that explains it.
        is_error: raise instead of warning.
    """
    message = f"`{field}` has no effect: {reason}."
    require(not is_error, f"{message} Remove it.")
    logger.warning("%s", message)


def check_command_fields(command: str, fields: Collection[str]) -> None:
    """Require that a command reads each overridden field.

    Args:
        command: the subcommand's name, or "profile --target".
        fields: the dotted names of the overridden fields.
    """
    for field in fields:
        if not _is_selected(field, *_COMMAND_FIELDS.get(command, ("*", ""))):
            report_ignored_field(field, f"`attnseg {command}` does not read it")


def check_frozen_encoder(config: ConfigDict, fields: Collection[str], is_resuming: bool) -> None:
    """Reject a config that freezes a randomly initialized encoder.

    Args:
        config: the config, with the overrides applied.
        fields: the overridden fields. If they include "model.frozen", only warn.
        is_resuming: only warn, since the run has already started.
    """
    model = config.model
    if model.frozen not in ("backbone", "lower_half") or model.start_from:
        return
    if model.pretrained and _get_encoder_name(config) != "plain":  # "plain" is U-Net's encoder.
        return
    message = f"model.frozen is {model.frozen}, but the encoder starts from random weights."
    overrides = ["`model.frozen=nothing`"]
    if model.pretrained:
        overrides.append("`model.pretrained=False`")
    if config.optimizer.layer_decay != 1 and _head_has_own_encoder(config):
        overrides.append("`optimizer.layer_decay=1`")
    require(
        "model.frozen" in fields or is_resuming,
        f"{message} To train it, set {' '.join(overrides)}",
    )
    warn_once(f"{message} The frozen layers will stay random.")


def _is_selected(field: str, patterns: str, exempt_patterns: str) -> bool:
    is_included, is_exempt = (
        any(fnmatchcase(field, pattern) for pattern in text.split())
        for text in (patterns, exempt_patterns)
    )
    return is_included and not is_exempt

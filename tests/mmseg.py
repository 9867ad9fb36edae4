"""Imports mmsegmentation, the reference implementation for several heads."""

import sys
import types

import pytest


def import_mmseg_models():
    """Import `mmseg.models`, or skip the test. mmcv's compiled operators are replaced by stubs."""
    pytest.importorskip("mmseg")
    stub = types.ModuleType("mmcv.ops")
    stub.__getattr__ = lambda name: getattr(object, name) if name[0] == "_" else object
    sys.modules["mmcv.ops"] = stub
    from mmseg import models

    return models

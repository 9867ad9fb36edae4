"""Error messages for failed downloads of pretrained weights. The Hub client is mocked."""

from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import errors

from attnseg import AttnsegError
from attnseg.models.backbones import BACKBONES
from attnseg.models.pretrained import read_backbone_weights


@pytest.mark.parametrize(
    ("error", "is_offline", "message"),
    [
        (errors.GatedRepoError("401", response=MagicMock()), False, "gated.*HF_TOKEN"),
        (errors.RepositoryNotFoundError("401", response=MagicMock()), False, "spelling"),
        (errors.EntryNotFoundError("404"), False, "no model.safetensors"),
        (errors.LocalEntryNotFoundError("check your connection"), True, "HF_HUB_OFFLINE is set"),
        (errors.LocalEntryNotFoundError("check your connection"), False, "cannot be reached"),
    ],
)
def test_download_error_names_the_cause(monkeypatch, error, is_offline, message):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", MagicMock(return_value=None))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", MagicMock(side_effect=error))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    with pytest.raises(AttnsegError, match=f"owner/name: .*{message}"):
        read_backbone_weights("owner/name", BACKBONES["resnet18"], {})

import numpy as np
import pytest

from attnseg import AttnsegError
from attnseg.inference.options import InferenceOptions, resolve_inference_options

STORED_CONFIG = {
    "scales": [0.5, 1],
    "flip": True,
    "window": [64, 96],
    "batch_size": 3,
    "every": 100,
}


def test_overrides_replace_stored_options_unless_they_are_none():
    assert resolve_inference_options({}) == (InferenceOptions(), 0)
    stored_options = InferenceOptions(scales=(0.5, 1), flip=True, window=(64, 96))
    assert resolve_inference_options(STORED_CONFIG, flip=None, batch_size=None) == (
        stored_options,
        3,
    )
    resolved = resolve_inference_options(
        STORED_CONFIG, scales=[2], flip=False, window=32, batch_size=0
    )
    assert resolved == (InferenceOptions(scales=(2,), window=(32, 32)), 0)
    assert resolve_inference_options(STORED_CONFIG, window=0)[0].window == ()
    assert InferenceOptions(window=np.array([32, 48])).window == (32, 48)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"window": 0, "overlap": 0.5}, "`overlap` has no effect"),
        ({"scales": "0.5,1"}, "scales is"),
        ({"scales": []}, "scales is"),
        ({"flip": 2}, "flip is 2"),
        ({"window": (32, 32, 3)}, "window is"),
        ({"overlap": 1}, "overlap is 1"),
        ({"tile": (512, 512)}, "tile is"),
        ({"batch_size": -1}, "batch_size is -1"),
    ],
)
def test_invalid_overrides_are_named(overrides, message):
    with pytest.raises(AttnsegError, match=message):
        resolve_inference_options(STORED_CONFIG, **overrides)

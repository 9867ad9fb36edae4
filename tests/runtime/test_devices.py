from types import SimpleNamespace

import pytest

from attnseg.runtime.devices import Target, get_device_target


@pytest.mark.parametrize(
    ("platform_version", "capability", "expected"),
    [("PJRT C API\ncuda 13000", "8.6", Target("cuda", 8.6)), ("rocm 7", "gfx90a", Target("rocm"))],
)
def test_get_device_target_distinguishes_cuda_from_rocm(platform_version, capability, expected):
    client = SimpleNamespace(platform_version=platform_version)
    device = SimpleNamespace(platform="gpu", compute_capability=capability, client=client)
    assert get_device_target(device) == expected

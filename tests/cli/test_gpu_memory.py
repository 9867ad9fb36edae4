import os
from unittest import mock

import pytest

from attnseg.cli.process import allocate_gpu_memory_on_demand


@pytest.mark.parametrize(
    ("environment", "expected_additions"),
    [
        ({}, {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "0.9"}),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, {}),
    ],
)
def test_gpu_preallocation_is_disabled_unless_user_configured_it(environment, expected_additions):
    with mock.patch.dict(os.environ, environment, clear=True):
        allocate_gpu_memory_on_demand()
        assert dict(os.environ) == environment | expected_additions

import os
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":  # `make test-gpu` sets it.
    # Compilation dominates the tests' time, and disabling LLVM's optimization halves it.
    flags = "--xla_backend_optimization_level=0"
    if version("jaxlib").startswith("0.10."):  # The legacy emitters compile faster still.
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

# The hub's HTTP client raises OverflowError for a timeout of over 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Schedule the files with slow tests first, to balance the xdist workers."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.parent.name != "studies", item.path not in slow_paths))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["ATTNSEG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def tiny_backbones():
    from tests.tiny import add_tiny_backbones  # JAX reads the flags above when it is imported.

    add_tiny_backbones()


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("ATTNSEG_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip("no real data: set ATTNSEG_TEST_DATA")
    return directory

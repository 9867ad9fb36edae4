"""The scan's cache and progress output."""

import json

import pytest

from attnseg import progress
from attnseg.data.folder import near_duplicates, statistics
from attnseg.data.folder.cache import read_cache_entry, write_cache_entry
from attnseg.filesystem import get_cache_directory
from tests.folders import get_split_ids, run_scan, write_pairs


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNSEG_CACHE", str(tmp_path / "cache"))
    return write_pairs(tmp_path / "data")


def list_cache_files():
    return sorted(get_cache_directory("checked").iterdir())


def test_second_scan_decodes_and_compares_no_image(root, monkeypatch):
    expected = run_scan(root)
    monkeypatch.delattr(statistics, "_summarize_sample")
    monkeypatch.delattr(near_duplicates, "_compare_blocks")
    assert run_scan(root) == expected


def test_cache_contains_only_json_without_python_identifiers(root):
    run_scan(root)
    assert len(list_cache_files()) == 2
    for path in list_cache_files():
        content = path.read_text().partition("\n")[2]
        assert all(isinstance(json.loads(line), list) for line in content.splitlines())
        assert not any(text in content for text in ("attnseg", "Statistics", "pixel_counts"))


@pytest.mark.parametrize("content", [b"", b"[1]", b"{\n", b"\xff\n[0]"])
def test_corrupt_cache_files_are_rebuilt(root, content):
    expected = get_split_ids(root)
    for path in list_cache_files():
        path.write_bytes(content)
    assert get_split_ids(root) == expected
    assert all(path.read_bytes() != content for path in list_cache_files())


def test_cached_statistics_with_another_layout_are_recomputed(root):
    expected = run_scan(root)
    (key,) = (path.stem for path in list_cache_files() if not path.stem.startswith("components"))
    write_cache_entry(key, [row[1:] for row in read_cache_entry(key)])
    assert run_scan(root) == expected


def test_every_slow_phase_reports_progress(root, monkeypatch):
    descriptions = []
    monitor_phase = progress._monitor_phase

    def record_phase(description, total):
        descriptions.append(description)
        return monitor_phase(description, total)

    monkeypatch.setattr(progress, "_monitor_phase", record_phase)
    run_scan(root)
    assert set(descriptions) >= {
        f"Listing the files in {root}",
        "Matching labels to images",
        "Checking images and labels",
        "Searching for near-duplicates",
    }

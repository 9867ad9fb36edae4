import pytest

from attnseg import AttnsegError
from attnseg.cli.flags import format_flags
from attnseg.runtime import memory
from attnseg.runtime.devices import Target, use_target


@pytest.mark.parametrize(
    ("cgroups", "limited_file", "unlimited_file"),
    [
        ("0::/job/step", "job/memory.max", "job/step/memory.max"),
        ("0::/", "memory.max", "other/memory.max"),
        ("4:memory:/job\n1:cpu:/", "memory/job/memory.limit_in_bytes", "cpu/memory.max"),
    ],
)
def test_get_memory_limit_reads_cgroup_limits(
    tmp_path, monkeypatch, cgroups, limited_file, unlimited_file
):
    contents = {"cgroup": cgroups, limited_file: "123456\n", unlimited_file: "max\n"}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit() == 123_456


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_oom_error_mentions_other_processes_only_on_gpu(platform):
    with (
        pytest.raises(AttnsegError, match="Lower it") as raised,
        use_target(Target(platform)),
        memory.translate_oom_error("Lower it."),
    ):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    assert ("another process" in str(raised.value)) == (platform == "cuda")


@pytest.mark.parametrize("hint", [memory.TRAINING_OOM_HINT, memory.INFERENCE_OOM_HINT])
def test_oom_hint_names_arguments_that_the_cli_converts_to_flags(hint):
    assert "--" not in hint
    assert format_flags(hint).count("--") == hint.count("`") / 2 > 0

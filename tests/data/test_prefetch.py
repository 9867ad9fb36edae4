"""The size of the decoding thread pool."""

from attnseg.data.prefetch import choose_thread_count


def test_thread_count_follows_cpu_affinity(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 128)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {4, 5, 6})
    assert choose_thread_count() == 3

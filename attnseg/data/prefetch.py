"""An ordered, multi-threaded `map` with a bounded prefetch buffer."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 16
_MAX_PREFETCH_PIXELS = 2**25
_MAX_PREFETCH_COUNT = 32


def choose_thread_count() -> int:
    """Choose the size of a decoding thread pool. Pillow and OpenCV release the GIL.

    Returns:
        The number of CPUs that this process may run on, up to 16.
    """
    return min(len(os.sched_getaffinity(0)), _MAX_THREADS)


def choose_prefetch_count(shapes: Iterable[tuple[int, ...]]) -> int:
    """Choose a prefetch buffer size that bounds the memory of decoded images.

    Args:
        shapes: the height and width of each image.

    Returns:
        The number of images to prefetch, from 0 to 32.
    """
    max_pixel_count = max(map(math.prod, shapes), default=1)
    return min(_MAX_PREFETCH_PIXELS // max_pixel_count, _MAX_PREFETCH_COUNT)


def prefetch_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    prefetch_count: int,
    thread_count: int = 0,
) -> Generator[Result, None, None]:
    """Map `function` over `items` in a thread pool, which is shut down with the generator.

    Args:
        function: called in a worker thread. Its exceptions are raised in the consumer.
        items: consumed lazily, in the consumer's thread.
        prefetch_count: how many items are submitted beyond the one that the consumer waits for.
        thread_count: the size of the pool, or 0 for one thread per core.

    Yields:
        The results, in the order of `items`.
    """
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count or choose_thread_count()) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

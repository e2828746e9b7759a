"""Spread work over threads. Pillow, NumPy and torch release the GIL, and threads need no pickling and die with us."""

import contextlib
import ctypes
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import psutil
import torch

from torchsal.errors import require

_BYTES_A_WORKER, _SHARE_OF_MEMORY = 300_000_000, 1 / 12
"""What one queue may hold: enough to keep each worker busy with 24 MP photos, if the machine has the memory."""
_MOST_BY_DEFAULT = 16
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
_MEMORY_FILES = "memory.max", "memory/memory.limit_in_bytes"


def usable_cores() -> int:
    """Count this process's share of the cores that the machine, or its container's quota, allows."""
    cores = os.process_cpu_count() or 1
    for names in _QUOTA_FILES:
        # With no limit, the quota reads "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def usable_memory() -> int:
    """Give this process's share of the bytes that the machine, or its container's limit, allows."""
    memory = psutil.virtual_memory().total
    for name in _MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int((_CGROUP / name).read_text()))
    return memory // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def release_freed_memory() -> None:
    """Give freed pages back to the system. glibc keeps them for each thread, so they would grow with the workers."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class Workers:
    """A pool of threads, each of which runs torch on one core.

    Args:
        count: By default, one for each usable core, up to 16.
    """

    def __init__(self, count: int | None = None) -> None:
        require(count is None or count > 0, f"the number of workers must be positive, not {count}")
        self.count = count or min(usable_cores(), _MOST_BY_DEFAULT)
        self.most_bytes = int(min(self.count * _BYTES_A_WORKER, usable_memory() * _SHARE_OF_MEMORY))
        self._pool = ThreadPoolExecutor(self.count, thread_name_prefix="torchsal")

    def __enter__(self) -> Self:
        own, everyone = torch.get_num_threads(), threading.Barrier(self.count)

        def take_one_core(_: int) -> None:
            # Asking first keeps torch from setting this thread up again later.
            torch.get_num_threads()
            torch.set_num_threads(1)
            everyone.wait()

        try:
            list(self._pool.map(take_one_core, range(self.count)))
        finally:
            everyone.abort()
            # The count is each thread's own, but the last one set is also what new threads start with.
            torch.set_num_threads(own)
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def map[T, R](
        self, function: Callable[[T], R], items: Iterable[T], ahead: int = 0, weigh: Callable[[T], int] = lambda _: 0
    ) -> Iterator[R]:
        """Yield a function's results in order, working a bounded way ahead.

        Args:
            function: Runs in the threads.
            items: Drawn lazily, in the caller's thread.
            ahead: How many items may be queued, if more than two for each thread.
            weigh: Gives the bytes that an item takes. The queue holds `most_bytes` at most, or else one item.
        """
        queue: deque[tuple[Future[R], int]] = deque()
        held, most = 0, max(ahead, 2 * self.count)
        for item in items:
            weight = weigh(item)
            while queue and (len(queue) >= most or held + weight > self.most_bytes):
                # Waking for each result costs more than handing it over, so wait for all that the threads can spare.
                if not queue[0][0].done() and len(queue) > 2 * self.count:
                    queue[len(queue) // 2 - self.count][0].exception()
                held -= queue[0][1]
                yield queue.popleft()[0].result()
            queue.append((self._pool.submit(function, item), weight))
            held += weight
        while queue:
            yield queue.popleft()[0].result()

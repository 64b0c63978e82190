"""Work on many files in parallel, ahead of whoever uses the results."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = min(os.cpu_count() or 1, 16)  # Pillow and hashlib release the GIL


def map_ahead(
    function: Callable[[Item], Result], items: Sequence[Item], chunk: int, ahead: int = 0
) -> Iterator[Result]:
    """`map` in threads, in order, running `ahead` items, or two chunks a thread, before the consumer."""
    pending: deque[Future[list[Result]]] = deque()
    pool = ThreadPoolExecutor(THREADS, thread_name_prefix="rangetriton-decode")
    try:
        for start in range(0, len(items), chunk):
            pending.append(pool.submit(list, map(function, items[start : start + chunk])))
            if len(pending) > max(ahead // chunk, 2 * THREADS):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

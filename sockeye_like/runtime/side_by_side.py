"""Running several searches at once, each on its share of torch's threads.

The operations of one step are too small to be split well among cores. Whole batches need no splitting.
"""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
AtEachStep = Callable[[], None]


def side_by_side(
    work: Callable[[Item, AtEachStep], Result], items: Sequence[Item], count: int, at_each_step: AtEachStep
) -> Generator[tuple[Item, Result], None, None]:
    """Results come as they are ready. `at_each_step` runs in the caller's thread, and may raise to end all work.

    Close the iterator if it is left early.
    """
    if count == 1:
        yield from ((item, work(item, at_each_step)) for item in items)
        return
    threads, ended = torch.get_num_threads(), threading.Event()
    events: queue.SimpleQueue[Future[Result] | None] = queue.SimpleQueue()

    def take_share() -> None:
        # A thread's first question to torch would overwrite what it has set.
        torch.get_num_threads()
        torch.set_num_threads(max(1, threads // count))

    def step() -> None:
        if ended.is_set():
            raise CancelledError
        events.put(None)

    pool = ThreadPoolExecutor(count, "search", take_share)
    try:
        pending = {pool.submit(work, item, step): item for item in items}
        for future in pending:
            future.add_done_callback(events.put)
        while pending:
            at_each_step()
            if done := events.get():
                yield pending.pop(done), done.result()
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
        # The last count that any thread has set is the default for new ones.
        torch.set_num_threads(threads)

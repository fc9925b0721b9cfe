"""Running the requests that arrive together as one batch, in a thread beside the event loop."""

import asyncio
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

Kind = TypeVar("Kind", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")

#: A batch starts after so long without a further request, or after the longest wait.
_GAP_SECONDS, _LONGEST_WAIT = 0.003, 0.03


@dataclass(frozen=True)
class _Job(Generic[Kind, Item, Result]):
    kind: Kind
    items: Sequence[Item]
    answer: asyncio.Future[Sequence[Result]]


class Batcher(Generic[Kind, Item, Result]):
    """Only jobs of one kind share a batch. The oldest job always comes next."""

    def __init__(self, run: Callable[[Kind, list[Item]], Sequence[Result]], size: int) -> None:
        """`run` gives a result for each item. A batch takes no further job once it has `size` items."""
        self._run, self._size = run, size
        self._thread = ThreadPoolExecutor(1, "batches")
        self._waiting: list[_Job[Kind, Item, Result]] = []
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, kind: Kind, items: Sequence[Item]) -> Sequence[Result]:
        job: _Job[Kind, Item, Result] = _Job(kind, items, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.answer

    async def _work(self) -> None:
        while self._waiting:
            count, deadline = 0, time.monotonic() + _LONGEST_WAIT
            while count < len(self._waiting) < self._size and time.monotonic() < deadline:
                count = len(self._waiting)
                await asyncio.sleep(_GAP_SECONDS)
            await self._answer(self._next_batch())

    def _next_batch(self) -> list[_Job[Kind, Item, Result]]:
        batch, rest, room = [], [], self._size
        for job in self._waiting:
            if room > 0 and job.kind == self._waiting[0].kind:
                batch.append(job)
                room -= len(job.items)
            else:
                rest.append(job)
        self._waiting = rest
        return batch

    async def _answer(self, jobs: Sequence[_Job[Kind, Item, Result]]) -> None:
        items = [item for job in jobs for item in job.items]
        try:
            results = iter(
                await asyncio.get_running_loop().run_in_executor(self._thread, self._run, jobs[0].kind, items)
            )
        except Exception as error:
            if len(jobs) > 1:
                # Halving finds the job that is to blame, and the others still get their answers.
                await self._answer(jobs[: len(jobs) // 2])
                await self._answer(jobs[len(jobs) // 2 :])
            elif not jobs[0].answer.cancelled():
                jobs[0].answer.set_exception(error)
            return
        for job in jobs:
            own = [next(results) for _ in job.items]
            if not job.answer.cancelled():
                job.answer.set_result(own)

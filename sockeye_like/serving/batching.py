"""Running the requests that arrive together as one batch, in a thread beside the event loop."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

Kind = TypeVar("Kind", bound=Hashable)
Item = TypeVar("Item")
Result = TypeVar("Result")

#: A batch waits for the clients of the last one: so long for each further request, and so long in all.
_GAP_SECONDS, _LONGEST_WAIT = 0.003, 0.03


@dataclass(frozen=True)
class _Job(Generic[Kind, Item, Result]):
    kind: Kind
    items: Sequence[Item]
    size: int
    answer: asyncio.Future[Sequence[Result]]


class _Abandoned(Exception):
    """Ends a batch whose work is mostly for jobs that were cancelled."""


class Batcher(Generic[Kind, Item, Result]):
    """Only jobs of one kind share a batch. The oldest job always comes next."""

    def __init__(self, run: Callable[[Kind, list[Item], Callable[[], None]], Sequence[Result]], size: int) -> None:
        """`run` gives a result for each item, and calls its last argument at each step.

        The jobs of a batch have at most `size` between them. A larger job runs alone.
        """
        self._run, self._size = run, size
        self._thread = ThreadPoolExecutor(1, "batches")
        self._waiting: list[_Job[Kind, Item, Result]] = []
        self._worker: asyncio.Task[None] | None = None
        #: So many jobs were in progress when the last batch ended. Most clients ask again as soon as they are answered.
        self._expected, self._all_are_back = size, asyncio.Event()

    async def submit(self, kind: Kind, items: Sequence[Item], size: int) -> Sequence[Result]:
        """`size` measures the work. Cancelling this call drops the job, also when it has begun."""
        job: _Job[Kind, Item, Result] = _Job(kind, items, max(1, size), asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if len(self._waiting) >= self._expected:
            self._all_are_back.set()
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await job.answer
        except asyncio.CancelledError:
            self._waiting = [other for other in self._waiting if other is not job]
            raise

    async def _work(self) -> None:
        while self._waiting:
            count, deadline = 0, time.monotonic() + _LONGEST_WAIT
            while count < len(self._waiting) < self._expected and time.monotonic() < deadline:
                count = len(self._waiting)
                self._all_are_back.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._all_are_back.wait(), _GAP_SECONDS)
            await self._answer(batch := self._next_batch())
            self._expected = min(self._size, len(batch) + len(self._waiting))

    def _next_batch(self) -> list[_Job[Kind, Item, Result]]:
        batch, rest, room = self._waiting[:1], [], self._size - sum(job.size for job in self._waiting[:1])
        for job in self._waiting[1:]:
            if job.size <= room and job.kind == batch[0].kind:
                batch.append(job)
                room -= job.size
            else:
                rest.append(job)
        self._waiting = rest
        return batch

    async def _answer(self, jobs: Sequence[_Job[Kind, Item, Result]]) -> None:
        if not (jobs := [job for job in jobs if not job.answer.cancelled()]):
            return
        items, size = [item for job in jobs for item in job.items], sum(job.size for job in jobs)

        def at_each_step() -> None:
            # The others must start again, so for a smaller share it is cheaper to finish.
            if 2 * sum(job.size for job in jobs if job.answer.cancelled()) >= size:
                raise _Abandoned

        loop = asyncio.get_running_loop()
        try:
            results = iter(await loop.run_in_executor(self._thread, self._run, jobs[0].kind, items, at_each_step))
        except _Abandoned:
            await self._answer(jobs)
        except Exception as error:
            if len(jobs) > 1:
                # Halving finds the job that is to blame, and the others still get their answers.
                await self._answer(jobs[: len(jobs) // 2])
                await self._answer(jobs[len(jobs) // 2 :])
            elif not jobs[0].answer.cancelled():
                jobs[0].answer.set_exception(error)
        else:
            for job in jobs:
                answer = [next(results) for _ in job.items]
                if not job.answer.cancelled():
                    job.answer.set_result(answer)

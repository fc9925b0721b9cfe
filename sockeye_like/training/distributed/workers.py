"""The processes of a run, and how they communicate. A single process is a group of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from sockeye_like.core.errors import OutOfMemory, RunFailed, UserError

Result = TypeVar("Result")


@dataclass
class Workers:
    device: torch.device
    rank: int = 0
    count: int = 1
    #: A gloo group whose timeout outlasts any decoding. Gradients go through the default group instead.
    control: dist.ProcessGroup | None = None
    #: A second gloo group, for the thread that writes checkpoints
    background: dist.ProcessGroup | None = None
    #: For the heartbeat: how many collectives this worker has begun, and whether it is in work that needs none
    collectives: int = 0
    is_in_local_work: bool = False
    #: The process groups in which all workers begin the same collectives, in the same order
    lockstep_groups: list[dist.ProcessGroup] = field(default_factory=list)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def carry_on_alone(self) -> None:
        """Rank zero calls this once the others are out of reach."""
        self.count, self.control = 1, None

    def for_background(self) -> "Workers":
        return Workers(self.device, self.rank, self.count, self.background)

    def gather(self, value: Result) -> list[Result]:
        if self.control is None:
            return [value]
        self.collectives += 1
        everyone: list[Any] = [None] * self.count
        dist.all_gather_object(everyone, value, group=self.control)
        return everyone

    def broadcast(self, value: Result) -> Result:
        """Returns rank zero's value."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return value if self.is_rank_zero else box[0]

    def gather_numbers(self, numbers: Sequence[float]) -> torch.Tensor:
        """Returns a table with a row for each worker. It is cheap enough for every update."""
        self.collectives += 1
        table = torch.zeros((self.count, len(numbers)), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        if self.count > 1:
            dist.all_reduce(table, group=self.control)
        return table

    def on_all_ranks(self, work: Callable[[], Result]) -> Result:
        """Every worker does `work`. If it raises on one, it raises on all, so that none is left waiting."""
        try:
            result = self._do_locally(work)
        except Exception as error:
            self.gather(self._for_the_others(error))
            raise
        for failure in self.gather(None):
            if failure:
                raise failure
        return result

    def rank_zero_only(self, work: Callable[[], Result]) -> Result | None:
        """Rank zero does `work` while the others wait. They get None, or raise if it has failed."""
        return self.on_all_ranks(lambda: work() if self.is_rank_zero else None)

    def broadcast_from_rank_zero(self, work: Callable[[], Result]) -> Result:
        """As `rank_zero_only`, but every worker gets the result, which should be small."""
        return cast(Result, self.broadcast(self.rank_zero_only(work)))

    def _do_locally(self, work: Callable[[], Result]) -> Result:
        self.is_in_local_work = True
        try:
            return work()
        finally:
            self.is_in_local_work = False

    def _for_the_others(self, error: Exception) -> Any:
        if type(error) in (UserError, RunFailed, OutOfMemory):
            return type(error)(str(error))
        return RunFailed(f"Worker {self.rank} failed: {type(error).__name__}: {error}")


def is_lost_contact(error: BaseException) -> bool:
    """Whether a collective failed. The cause may lie with another worker, or be in the error's own text."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))

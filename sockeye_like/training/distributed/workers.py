"""The processes of a run, and how they agree. A single process is a group of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sockeye_like.core.errors import RunFailed, UserError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    device: torch.device
    rank: int = 0
    count: int = 1
    #: A gloo group whose timeout outlasts any decoding. Gradients go through the default group instead.
    control: dist.ProcessGroup | None = None

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def gather(self, own: Result) -> list[Result]:
        if self.control is None:
            return [own]
        everyone: list[Any] = [None] * self.count
        dist.all_gather_object(everyone, own, group=self.control)
        return everyone

    def share(self, value: Result) -> Result:
        """The primary's value."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return value if self.is_primary else box[0]

    def gather_numbers(self, own: Sequence[float]) -> torch.Tensor:
        """(workers, numbers), cheaply enough for every update."""
        table = torch.zeros((self.count, len(own)), dtype=torch.float64)
        table[self.rank] = torch.tensor(own, dtype=torch.float64)
        if self.count > 1:
            dist.all_reduce(table, group=self.control)
        return table

    def together(self, work: Callable[[], Result]) -> Result:
        """Each does `work`. If it fails on one, it fails on all, so that none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gather(self._for_the_others(error))
            raise
        for failure in self.gather(None):
            if failure:
                raise failure
        return result

    def on_primary(self, work: Callable[[], Result]) -> Result:
        """The primary does `work` while the others wait. All get its result, or hear of its failure."""
        result: Any = self.together(work if self.is_primary else lambda: None)
        shared: Result = self.share(result)
        return shared

    def _for_the_others(self, error: Exception) -> Any:
        if type(error) in (UserError, RunFailed):
            return type(error)(str(error))
        return RunFailed(f"Worker {self.rank} failed: {type(error).__name__}: {error}")


def is_lost_contact(error: BaseException) -> bool:
    """Whether a collective failed, which means that the real cause lies with another worker."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))

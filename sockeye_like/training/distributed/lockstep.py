"""Keeping in step with the other workers after a pass has failed halfway.

They are waiting in that pass's next collective, of DDP, FSDP or batch norm. Every pass has the same collectives,
whatever its batch. So they are recorded beforehand, and a worker whose pass has failed plays the rest with zeros.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sockeye_like.device.torch_compat import collectives_begun, map_leaves, observing_collectives
from sockeye_like.training.distributed.workers import Workers


@dataclass
class _Script:
    #: Each collective, after the number that the pass had begun before it
    calls: list[tuple[int, Callable[[], None]]] = field(default_factory=list)
    length: int = 0
    #: False if a collective has gone unseen, or torch does not count them
    is_whole: bool = True


class Lockstep:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        #: The collectives of a pass, by whether it ends an update
        self._scripts: dict[bool, _Script] = {}

    @property
    def can_catch_up(self) -> bool:
        scripts = self._scripts.values()
        return self._workers.count == 1 or (len(scripts) == 2 and all(script.is_whole for script in scripts))

    def position(self) -> int:
        return sum(map(collectives_begun, self._workers.lockstep_groups))

    @contextlib.contextmanager
    def recording(self, is_last: bool) -> Iterator[None]:
        """Wraps one pass."""
        script, start = _Script(), self.position()

        def note(method: Callable[..., Any], group: Any, *arguments: Any, **named: Any) -> Any:
            before = self.position() - start
            # The control group carries small tables, which the other workers check against their own.
            makers = map_leaves(functools.partial(_maker, group is self._workers.control), (arguments, named))
            script.calls.append((before, functools.partial(_play, method, group, makers)))
            work = method(group, *arguments, **named)
            script.is_whole &= script.length == before < self.position() - start
            script.length = self.position() - start
            return work

        with observing_collectives(note):
            yield
        script.is_whole &= script.length == self.position() - start
        self._scripts[is_last] = script

    def catch_up(self, start: int, passes: int) -> None:
        """Joins the collectives that are left of an update of so many passes, which began at the position `start`."""
        if self._workers.count == 1:
            return
        reached = self.position()
        for script in itertools.chain([self._scripts[False]] * (passes - 1), [self._scripts[True]]):
            for before, play in script.calls:
                if start + before >= reached:
                    play()
            start += script.length


def _maker(keeps_values: bool, leaf: Any) -> Callable[[], Any]:
    if not isinstance(leaf, Tensor):
        return lambda: leaf
    if keeps_values:
        return leaf.clone().clone
    return functools.partial(torch.zeros, leaf.shape, dtype=leaf.dtype, device=leaf.device)


def _play(method: Callable[..., Any], group: Any, makers: Any) -> None:
    arguments, named = map_leaves(lambda make: make(), makers)
    if work := method(group, *arguments, **named):
        work.wait()

"""A second `Parallelism` and a second `StateStore`, each of which the trainer takes without a change."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sockeye_like.train import train
from test.helpers.faults import signalled_after
from test.helpers.processes import rank, succeed
from test.helpers.runs import assert_same_run
from test.helpers.training import FLAT, resumed_at, rolled_back_to

#: No checkpoint after the first improves, so every second one reduces the learning rate and rolls back.
FLAGS = (
    "--max-updates 12 --checkpoint-interval 3 --optimized-metric flat --decode-and-evaluate 1 --ema-decay 0.9 "
    "--learning-rate-reduce-num-not-improved 2 --update-interval 2 --gradient-clipping-type norm --average-best 2"
)


class ByHand:
    """All-reduces without DDP. Each worker saves the optimizer state of every second parameter only."""

    description = "all-reduce by hand"
    is_replicated, mesh = True, None

    def __init__(self, settings, workers):
        self._workers = workers

    def place(self, job, precision):
        self.load_weights(job.task.model, job.task.model.state_dict())

    def release(self, has_failed):
        del self._module

    def whole_on_rank_zero(self):
        return contextlib.nullcontext()

    def gathered(self, weights):
        return weights

    def wrap(self, module):
        self._module = module
        return module

    @contextlib.contextmanager
    def backward_pass(self, synchronize):
        yield
        for parameter in self._module.parameters() if synchronize else ():
            dist.all_reduce(parameter.grad.div_(self._workers.count))

    def backward(self, loss, synchronize):
        loss.backward()

    def seconds_waited(self):
        return 0.0

    def clip_gradients(self, parameters, options):
        return torch.nn.utils.clip_grad_norm_(parameters, options.gradient_clipping_threshold)

    def local_weights(self, model, **_):
        # A collective, as gathering shards would be: it would time out unless every worker got here.
        return copy.deepcopy(dict(self._workers.gather(model.state_dict())[0]))

    def load_weights(self, model, weights):
        model.load_state_dict(self._workers.broadcast(weights))

    def optimizer_state(self, optimizer):
        state = optimizer.state_dict()["state"]
        return copy.deepcopy({index: state[index] for index in state if index % 2 == self._workers.rank})

    def load_optimizer_state(self, optimizer, state):
        whole = {index: values for part in self._workers.gather(state) for index, values in part.items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": whole})


class FileForEachWorker:
    """A state is a folder, into which every worker writes its own part."""

    def __init__(self, model_folder, workers, mesh):
        self._folder, self._workers = model_folder / "training_state", workers

    def paths(self):
        return sorted(self._folder.glob("state.*"), reverse=True)

    def load(self):
        state = self._read()
        best = state and state["best"]
        return state and state | {"best": best and {"checkpoint": best["checkpoint"], "has_moments": "moments" in best}}

    def load_best(self):
        return (self._read() or {}).get("best")

    def commit(self, state, new_best, workers):
        state = state | {"best": new_best or self.load_best()}
        unfinished = self._folder / "unfinished"
        workers.rank_zero_only(lambda: unfinished.mkdir(exist_ok=True))
        workers.on_all_ranks(lambda: torch.save(state, unfinished / str(workers.rank)))
        workers.rank_zero_only(lambda: os.rename(unfinished, self._folder / f"state.{len(self.paths()):03d}"))

    def _read(self):
        paths = self._workers.broadcast_from_rank_zero(self.paths)
        return torch.load(paths[0] / str(self._workers.rank), weights_only=True) if paths else None


TOYS = {"choose_parallelism": ByHand, "open_state_store": FileForEachWorker}


def train_with(toys, words, stop_at=99):
    with contextlib.ExitStack() as stack:
        for name in toys:
            stack.enter_context(mock.patch(f"sockeye_like.training.run.{name}", TOYS[name]))
        if rank() == 0:
            stack.enter_context(signalled_after(stop_at))
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        train(words, metrics=FLAT)


@pytest.mark.long
def test_another_parallelism_gives_ddps_weights(run):
    """Its optimizer state is sharded, so it needs the other store to resume and to roll back."""
    ddp = run.beside("ddp")
    succeed(2, train_with, [], ddp.words(FLAGS))
    for stop_at in (7, 99):
        succeed(2, train_with, list(TOYS), run.words(FLAGS), stop_at)
    assert "then all-reduce by hand" in run.log and "DDP over" not in run.log
    assert 1 in rolled_back_to(run) and resumed_at(run) == [7]
    assert_same_run(run, ddp)
    torch.testing.assert_close(run.weights("params.average"), ddp.weights("params.average"), rtol=0, atol=0)


def test_another_store_resumes_exactly_and_can_be_overwritten(run):
    unbroken, states = run.beside("unbroken"), run.folder / "training_state"
    train_with([], unbroken.words(FLAGS))
    for stop_at in (4, 9, 99):
        train_with(["open_state_store"], run.words(FLAGS), stop_at)
    assert resumed_at(run) == [4, 9] and not run.states()
    assert_same_run(run, unbroken)
    train_with(["open_state_store"], run.words(f"{FLAGS} --overwrite-output"), 1)
    assert [path.name for path in states.glob("state.*")] == ["state.000"]

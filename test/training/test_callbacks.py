import os
import sys

import pytest
import torch

from sockeye_like import Callback, RunFailed, UserError, launch
from sockeye_like.train import train
from test.helpers.custom_models import fit
from test.helpers.processes import rank, succeed
from test.helpers.runs import SCRIPTED, assert_same_run, scripted
from test.helpers.training import launches, resumed_at

pytestmark = pytest.mark.eager


class Pruned(Exception):
    pass


class Recorder(Callback):
    def __init__(self):
        self.events = []

    def on_start(self, event):
        self.events.append(event)

    on_update = on_checkpoint = on_end = on_start

    def outline(self):
        return [(type(event).__name__.removesuffix("Event"), event.update, event.epoch) for event in self.events]


def raising(method, update, error):
    def handle(_, event):
        if event.update >= update:
            raise error

    return type("Raising", (Callback,), {method: handle})()


def test_the_events_of_a_run_and_of_its_resume(run):
    """An epoch has 7 updates."""
    first, second = Recorder(), Recorder()
    run.train("--max-updates 7 --log-interval 4", callbacks=[first])
    state = run.train("--max-updates 8 --log-interval 4", callbacks=[second])
    kinds = "Start Update Update Checkpoint Update Checkpoint End".split()
    assert first.outline() == list(zip(kinds, (0, 4, 5, 5, 7, 7, 7), (0, 1, 1, 1, 1, 1, 1), strict=True))
    assert second.outline() == [("Start", 7, 1), ("Update", 8, 2), ("Checkpoint", 8, 2), ("End", 8, 2)]
    start, _, checkpoint, end = second.events
    assert first.events[0].params_path is None and start.params_path.exists()
    assert checkpoint.metrics["epoch"] == 2 and run.column("epoch")[-1] == 1
    assert end.state == state and end.params_path.resolve() == (run.folder / "params.best").resolve()
    # Neither was typed: the first follows from the data, and the second from the workers.
    assert (start.settings["subword"], start.settings["batches_per_update"]) == (end.settings["subword"], 1)


@pytest.mark.parametrize(("average", "final"), [(9, "params.average"), (0, "params.00002")])
def test_events_tell_each_new_best_and_the_final_model(run, average, final):
    seen = Recorder()
    run.train(f"{SCRIPTED} --max-updates 4 --average-best 2", metrics=scripted(1, 3, 2, 3, average), callbacks=[seen])
    assert [event.is_best for event in seen.events if hasattr(event, "is_best")] == [True, True, False, False]
    end = seen.events[-1]
    assert end.params_path == run.folder / final and (run.folder / "params.best").resolve().name == final
    assert end.metrics["scripted-val"] == max(average, 3)


def test_an_update_can_stop_the_run(run):
    class Stop(Callback):
        def on_update(self, event):
            event.stop()

    state = run.train("--max-updates 10 --log-interval 3", callbacks=[Stop()])
    assert (state.updates, state.checkpoint) == (3, 1)


def test_an_exception_of_any_event_ends_the_run_saved_and_reaches_the_caller(run):
    plain, flags = run.beside("plain"), "--max-updates 12 --log-interval 2 --ema-decay 0.9"
    plain.train(flags)
    # The update event at 5 comes as the checkpoint begins, with the moving average in the model.
    for method, update in (("on_start", 0), ("on_update", 2), ("on_update", 5), ("on_checkpoint", 10), ("on_end", 0)):
        with pytest.raises(Pruned) as caught:
            run.train(flags, callbacks=[raising(method, update, error := Pruned())])
        assert caught.value is error
    assert not run.train(flags).trained and resumed_at(run) == [2, 5, 10, 12]
    assert [each["status"] for each in launches(run)] == ["failed"] * 5 + ["finished"]
    assert_same_run(run, plain)


@pytest.mark.parametrize(
    "hooks",
    [{"callbacks": [sys.exit]}, {"update_callbacks": [sys.exit]}, {"checkpoint_callback": sys.exit}],
    ids=lambda hooks: next(iter(hooks)),
)
def test_the_short_forms_end_a_run_in_the_same_way(run, hooks):
    with pytest.raises(SystemExit):
        run.train("--max-updates 10", **hooks)
    assert launches(run)[0]["updates"] == 5


def test_trainer_takes_a_callback(tmp_path):
    seen = Recorder()
    fit(lambda: torch.nn.Linear(3, 1), tmp_path, callbacks=[seen])
    assert {kind for kind, *_ in seen.outline()} == {"Start", "Update", "Checkpoint", "End"}
    assert seen.events[-1].settings["optimized_metric"] == "loss" and "loss-val" in seen.events[-1].metrics


class Misspelled(Callback):
    def on_train_end(self, event):
        pass


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [([Misspelled()], "on_train_end would never"), ([Recorder], "instances"), ([3], "instances"), (Recorder(), "list")],
)
def test_a_callback_that_would_never_run_is_refused(run, callbacks, message):
    with pytest.raises(UserError, match=message):
        run.train(callbacks=callbacks)


class Unsendable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def sweep(run, flags):
    """Only the primary has a callback."""
    for method, update, error in (("on_update", 2, Pruned("a")), ("on_checkpoint", 5, Unsendable("b", "c"))):
        expected = RunFailed if rank() and isinstance(error, Unsendable) else type(error)
        with pytest.raises(expected, match=f"{error}$"):
            run.train(flags, callbacks=[] if rank() else [raising(method, update, error)])
    run.train(flags)


def sweep_both_ways(run, flags):
    for parallel in ("ddp", "fsdp"):
        sweep(run.beside(parallel), f"{flags} --parallel {parallel}")
    run.train(flags)


@pytest.mark.long
def test_every_worker_gets_the_exception_and_they_can_train_again(run):
    succeed(2, sweep_both_ways, run, "--max-updates 7 --log-interval 2")
    assert resumed_at(run.beside("ddp")) == resumed_at(run.beside("fsdp")) == [2, 5]
    assert_same_run(run.beside("ddp"), run)


def pruned_on_the_primary(words):
    train(words, callbacks=[raising("on_checkpoint", 0, Pruned(os.environ["RANK"]))])


@pytest.mark.long
def test_launch_raises_a_callbacks_exception_as_itself(run):
    with pytest.raises(Pruned, match="^0$"):
        launch(pruned_on_the_primary, 2, run.words("--max-updates 9 --quiet"))
    assert launches(run)[0]["updates"] == 5

"""What `Trainer` reports of a user's task: named losses, metrics, logged updates, and a run without validation."""

import json

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from sockeye_like import Interrupted, Loss, Metric, Trainer, UserError
from sockeye_like.train import train
from test.helpers.custom_models import POINTS, assert_same_state, dataset
from test.helpers.faults import signalled_after
from test.helpers.processes import rank, succeed

DATA = dataset(POINTS)


class Task:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Linear(3, 1)

    def inputs(self, batch, training):
        return batch[0]

    def loss(self, outputs, batch):
        errors = outputs[0] - batch[1]
        parts = {"squares": errors.square().sum(), "absolute": errors.abs().sum()}
        # Only the second batch has this one, and so only the second worker.
        rare = {"rare": 10} if torch.equal(batch[0][0], POINTS[4]) else {}
        return Loss(sum(parts.values()), len(errors), parts=parts | rare)

    def predictions(self, outputs, batch):
        return outputs[0][:, 0], [(target,) for target in batch[1][:, 0]]


def worst(hypotheses, references):
    assert [reference for (reference,) in references] == POINTS.sum(1).tolist()
    return max(abs(hypothesis - reference) for hypothesis, (reference,) in zip(hypotheses, references, strict=True))


def trainer(output, task=None, validation=DATA, **settings):
    settings = {"execution": "eager", "initial_learning_rate": 0.05} | settings
    return Trainer(task or Task(), DataLoader(DATA, 4), validation, output=output, **settings)


def fit_and_note(folder, update_interval):
    events = []
    fitted = trainer(
        folder, max_num_epochs=2, update_interval=update_interval, log_interval=2,
        metrics=[Metric("worst", worst, higher_is_better=False)], update_callbacks=[events.append],
    )  # fmt: skip
    fitted.fit()
    (folder / f"{rank()}.json").write_text(json.dumps([[event.update, event.epoch, event.metrics] for event in events]))
    return fitted.history


def test_named_losses_metrics_and_update_events_are_right_on_one_worker_and_on_two(tmp_path):
    succeed(2, fit_and_note, tmp_path / "two", 1)
    fit_and_note(tmp_path / "one", 2)
    assert (tmp_path / "two" / "1.json").read_text() == "[]"
    for folder in (tmp_path / "one", tmp_path / "two"):
        model, row = nn.Linear(3, 1), trainer(folder).history[-1]
        model.load_state_dict(torch.load(folder / "params.00002"))
        errors = (model(POINTS)[:, 0] - POINTS.sum(1)).detach().abs().numpy()
        expected = {"squares": (errors**2).mean(), "absolute": errors.mean(), "rare": 0.5, "worst": errors.max()}
        assert {name: row[f"{name}-val"] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert row["squares-train"] + row["absolute-train"] == pytest.approx(row["loss-train"], rel=1e-5)
        events = json.loads((folder / "0.json").read_text())
        assert [event[:2] for event in events] == [[2, 1], [3, 1], [4, 2], [6, 2]]
        first = events[0][2]
        assert first["rare"] == 10 / 16 and first["squares"] + first["absolute"] == pytest.approx(first["loss"])
        assert f"squares {first['squares']:.4g}" in (folder / "log").read_text()


def test_named_losses_outlast_a_resume(tmp_path):
    with signalled_after(3), pytest.raises(Interrupted):
        trainer(tmp_path / "resumed", max_num_epochs=1).fit()
    both = [trainer(tmp_path / name, max_num_epochs=1) for name in ("resumed", "unbroken")]
    rows = [fitted.fit() and fitted.history[0] for fitted in both]
    assert rows[0]["squares-train"] == rows[1]["squares-train"] and rows[0]["rare-train"] == 0.5


def test_a_metric_picks_the_best_checkpoint_and_stops_the_run(tmp_path):
    scores = iter([1, 3, "fails", 2, 3, 9])
    metrics = [Metric("bleu", lambda *_: next(scores))]
    fitted = trainer(tmp_path, metrics=metrics, optimized_metric="bleu", max_num_checkpoint_not_improved=2)
    state = fitted.fit()
    assert (state.checkpoint, state.best_checkpoint, state.best_metric, state.converged) == (5, 2, 3, True)
    assert [row["bleu-val"] for row in fitted.history] == [1, 3, None, 2, 3]


def test_a_metric_gets_the_sources_that_the_task_predicts(tmp_path):
    class WithSources(Task):
        def predictions(self, outputs, batch):
            return *super().predictions(outputs, batch), batch[0]

    metrics = [Metric("same", lambda hypotheses, references, sources: sources == POINTS.tolist())]
    (fitted := trainer(tmp_path / "model", WithSources(), max_updates=1, metrics=metrics)).fit()
    assert fitted.history[0]["same-val"] == 1
    with pytest.raises(UserError, match="same takes sources"):
        trainer(tmp_path / "other", max_updates=1, metrics=metrics).fit()


def test_train_calls_update_callbacks(run):
    events = []
    train(run.words("--max-updates 5 --log-interval 2"), update_callbacks=[events.append])
    assert [event.update for event in events] == [2, 4, 5]
    assert set(events[0].metrics) == {"loss", "learning-rate", "gradient-norm", "tokens-per-second"}
    assert f"Update 2, epoch 1: loss {events[0].metrics['loss']:.3f}" in run.log


@pytest.mark.draws
def test_without_validation_data_the_last_checkpoint_is_the_result(tmp_path):
    validated, task = Task(), Task()
    assert trainer(tmp_path / "validated", validated, max_num_epochs=3).fit().best_checkpoint == 3
    for epochs in (1, 3):
        state = trainer(tmp_path / "not", task, None, max_num_epochs=epochs, execution="trace").fit()
    assert (state.checkpoint, state.best_checkpoint, state.best_metric) == (3, 3, None)
    assert_same_state(task.model, validated.model)
    log = (tmp_path / "not" / "log").read_text()
    assert "on a training batch" in log and "loss-train" in log and "-val" not in log and "the best" not in log
    assert (tmp_path / "not" / "training.png").exists()


def changed_task(**members):
    task = Task()
    vars(task).update(members)
    return task


def with_sums(**sums):
    return changed_task(loss=lambda outputs, _: Loss(outputs[0].sum(), 4, **sums))


def test_plain_numbers_count_as_sums(tmp_path):
    fitted = trainer(tmp_path, task=with_sums(correct=3, nll=0.0), max_updates=1)
    fitted.fit()
    assert (fitted.history[0]["accuracy-val"], fitted.history[0]["perplexity-val"]) == (75, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation": None, "max_updates": None}, "Give a limit"),
        ({"validation": None, "max_num_checkpoint_not_improved": 2}, "needed for max_num_checkpoint_not_improved"),
        ({"validation": None, "metrics": [Metric("worst", worst)]}, "needed for metrics"),
        ({"validation": None, "average_best": 2, "optimized_metric": "loss"}, "optimized_metric, average_best"),
        ({"validation": None, "learning_rate_scheduler_type": "plateau-reduce"}, "needed for the schedule"),
        ({"metrics": [worst]}, "list of Metric"),
        ({"metrics": [Metric("loss", worst)]}, "already.*'loss'"),
        ({"metrics": [Metric("worst", worst)], "task": nn.Module()}, r"predictions\(outputs, batch\)"),
        ({"metrics": [Metric("worst", worst)], "task": changed_task(predictions=lambda *_: [1])}, "two lists"),
        ({"metrics": [Metric("squares", worst)]}, "cannot be called 'squares'"),
        ({"task": with_sums(parts={"a=b": 1})}, "cannot be called 'a=b'"),
        ({"task": with_sums(parts={"kl": torch.ones(4)})}, "kl.*one number"),
        ({"task": with_sums(correct=torch.ones(4))}, "correct.*one number"),
        ({"task": changed_task(loss=lambda *_: Loss(1.0, 4))}, "must return Loss"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, **{"max_updates": 1} | settings).fit()


def test_a_plateau_scheduler_needs_validation_data(tmp_path):
    optimizer = torch.optim.SGD((task := Task()).model.parameters())
    custom = {"optimizer": optimizer, "scheduler": ReduceLROnPlateau(optimizer)}
    with pytest.raises(UserError, match="needed for ReduceLROnPlateau"):
        Trainer(task, DATA, output=tmp_path, batch_size=4, max_updates=1, **custom)

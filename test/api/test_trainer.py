import copy
import os
import random
import re
import signal
import threading

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from sockeye_like import Interrupted, Loss, RunFailed, Trainer, UserError, launch, load
from sockeye_like.training.checkpoint.history import read_metrics
from test.helpers.faults import signalled_after
from test.helpers.processes import python, rank, succeed

_POINTS = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(_POINTS, _POINTS.sum(1, keepdim=True))


class Regression:
    """Its loss counts only the positive targets, so the count is not the number of examples."""

    def __init__(self, dropout=0.0, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))

    def inputs(self, batch, training):
        return batch[0]

    def loss(self, outputs, batch):
        counted = batch[1] > 0
        return Loss(((outputs[0] - batch[1]).square() * counted).sum(), counted.sum())


class Noisy(TensorDataset):
    def __getitem__(self, index):
        point, target = super().__getitem__(index)
        return point + torch.randn(3) * random.random(), target


def same_weights(task, other, tolerance=0.0):
    torch.testing.assert_close(task.model.state_dict(), other.model.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("interval", ["update", "epoch"])
def test_it_trains_as_a_hand_written_loop_does(tmp_path, interval):
    def parts():
        task = Regression()
        groups = [{"params": task.model[0].parameters(), "lr": 0.02}, {"params": task.model[3].parameters()}]
        optimizer = torch.optim.SGD(groups, 0.05, 0.5)
        return task, optimizer, lr_scheduler.StepLR(optimizer, 1, 0.8)

    (plain, optimizer, scheduler), loader = parts(), DataLoader(DATA, 8)
    for _ in range(3):
        for number, batch in enumerate(loader, 1):
            loss = plain.loss((plain.model(batch[0]),), batch)
            optimizer.zero_grad()
            (loss.total / loss.count).backward()
            optimizer.step()
            if interval == "update" or number == len(loader):
                scheduler.step()
    task, optimizer, scheduler = parts()
    custom = {"optimizer": optimizer, "scheduler": scheduler, "scheduler_interval": interval}
    trainer = Trainer(task, loader, DATA, output=tmp_path, max_num_epochs=3, **custom)
    assert trainer.history == [] and trainer.fit().best_checkpoint == 3
    same_weights(task, plain, 1e-6)
    loss = plain.loss((plain.model(_POINTS),), DATA.tensors)
    assert [row["epoch"] for row in trainer.history] == [1, 2, 3]
    assert trainer.history[-1]["loss-val"] == pytest.approx((loss.total / loss.count).item(), rel=1e-5)


def test_a_weight_that_is_tied_to_its_transpose_is_saved_as_it_is(tmp_path):
    task, first, second = Regression(), nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = nn.Parameter(first.weight.detach().t())
    task.model = nn.Sequential(first, second, nn.Linear(3, 1))
    Trainer(task, DATA, output=tmp_path, batch_size=8, max_updates=1, execution="eager").fit()
    saved = torch.load(tmp_path / "params.best", weights_only=True)
    assert torch.equal(saved["1.weight"], saved["0.weight"].t())


SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
    "steps": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 9]),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
}


@pytest.mark.long
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_resumed_run_with_loader_processes_equals_an_unbroken_one_without(tmp_path, scheduler):
    def fit(name, processes, seed=0):
        task = Regression(0.3, seed)
        optimizer = torch.optim.Adam(task.model.parameters(), 0.05)
        loader = DataLoader(Noisy(*DATA.tensors), 4, shuffle=True, num_workers=processes)
        custom = {"optimizer": optimizer, "scheduler": SCHEDULERS[scheduler](optimizer)}
        trainer = Trainer(task, loader, DATA, output=tmp_path / name, max_num_epochs=4, **custom)
        trainer.fit()
        return task, [(row["loss-train"], row["learning-rate"]) for row in trainer.history]

    with signalled_after(12), pytest.raises(Interrupted):
        fit("broken", 1)
    (resumed, history), (unbroken, expected) = fit("broken", 1, seed=9), fit("unbroken", 0)
    same_weights(resumed, unbroken)
    assert history == expected and history[0][1] != history[-1][1]


def fit_with_flags(output, **settings):
    task = Regression(0.2, seed=rank())
    settings = {"optimizer": "sgd", "initial_learning_rate": 0.05, "max_num_epochs": 2} | settings
    Trainer(task, Noisy(*DATA.tensors), DATA, output=output, batch_size=4, **settings).fit()
    return task


def test_a_trace_made_on_one_row_trains_as_the_eager_model_does(tracer, tmp_path):
    tasks = {"trace": Regression(0.2), "eager": Regression(0.2)}
    for execution, task in tasks.items():
        one_row = TensorDataset(torch.ones(1, 3), torch.ones(1, 1))
        Trainer(
            task, DATA, one_row, output=tmp_path / execution, batch_size=6, max_updates=5, execution=execution
        ).fit()
    log = (tmp_path / "trace" / "log").read_text()
    assert f"traced with {tracer}" in log and "eagerly" not in log
    same_weights(*tasks.values())


@pytest.mark.long
def test_two_workers_with_different_first_weights_equal_one(tmp_path):
    succeed(2, fit_with_flags, tmp_path / "two")
    alone = fit_with_flags(tmp_path / "one", update_interval=2)
    torch.testing.assert_close(torch.load(tmp_path / "two" / "params.best"), dict(alone.model.state_dict()))


@pytest.mark.draws
def test_after_half_precision_and_early_stopping_the_model_has_its_best_float32_weights(tmp_path):
    half = {"amp": True, "amp_dtype": "bfloat16", "amp_level": "O2", "max_num_checkpoint_not_improved": 2}
    task = fit_with_flags(tmp_path, max_num_epochs=None, initial_learning_rate=0.3, **half)
    best = torch.load(tmp_path / "params.best")
    torch.testing.assert_close(dict(task.model.state_dict()), best, rtol=0, atol=0)
    assert not task.model.training and (tmp_path / "training.png").exists()
    assert read_metrics(tmp_path)[-1]["converged"]


class Branching(nn.Linear):
    def forward(self, points):
        return super().forward(points if points.sum() > 0 else -points)


def test_a_model_that_cannot_be_traced_runs_eagerly(tracer, tmp_path, capfd):
    task = Regression()
    task.model = Branching(3, 1)
    assert Trainer(task, DATA, DATA, output=tmp_path, batch_size=4, max_updates=2).fit().updates == 2
    log = (tmp_path / "log").read_text()
    assert re.search(f"{tracer}.*eager", log) and "Execution: eager" in log
    assert "def forward" not in capfd.readouterr().err
    task.model = nn.Linear(2, 1)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied|channels"):
        Trainer(task, DATA, DATA, output=tmp_path / "wrong", batch_size=4).fit()


def test_what_cannot_work_is_refused(tmp_path):
    task, bare = Regression(), Regression()
    bare.loss = lambda outputs, _: outputs[0].sum()
    optimizer = torch.optim.SGD(task.model.parameters())
    unsaveable = lr_scheduler.StepLR(copy.deepcopy(optimizer), 1)
    unsaveable.optimizer, unsaveable.rule = optimizer, random.Random()
    for settings, message in (
        ({"task": bare}, r"must return Loss\(total, count\)"),
        ({"task": bare, "optimizer": optimizer}, "task.model"),
        ({"optimizer": optimizer, "initial_learning_rate": 1}, "initial_learning_rate"),
        ({"optimizer": optimizer, "scheduler": unsaveable}, "state_dict"),
        ({"scheduler": unsaveable}, "scheduler.*optimizer"),
        ({"max_epochs": 3}, "max_num_epochs"),
        ({"optimized_metric": "accuracy"}, "correct="),
        ({"training_data": iter(DATA)}, "IterableDataset"),
        ({"training_data": DataLoader(DATA, sampler=DistributedSampler(DATA, 2, 0))}, "DistributedSampler"),
        ({"batch_size": None}, "batch_size"),
    ):
        usual = {"task": task, "training_data": DATA, "validation_data": DATA, "output": tmp_path, "batch_size": 4}
        with pytest.raises(UserError, match=message):
            Trainer(**usual | settings).fit()


def fail(how):
    if rank() == 1 and how == "user":
        raise UserError("a file: it is missing")
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "error", "message"), [("user", UserError, "^a file: it"), ("kill", RunFailed, "Worker 1")]
)
def test_launch_raises_what_a_worker_did_and_restores_the_signal_handlers(how, error, message):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(error, match=message):
        launch(fail, 2, how)
    assert signal.getsignal(signal.SIGINT) is handler


WITHOUT_A_SCRIPT = """
import os, torch
from sockeye_like import launch

class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return index**2

def work(data):
    data.seen = [int(one) for one in torch.utils.data.DataLoader(data, num_workers=1)], os.environ["WORLD_SIZE"]
    return data

result = launch(work, 2, Squares())
print(type(result) is Squares, *result.seen)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "given", [{"words": ["-c", WITHOUT_A_SCRIPT]}, {"words": ["-"], "input": WITHOUT_A_SCRIPT}], ids=["-c", "stdin"]
)
def test_launch_takes_functions_and_classes_that_are_in_no_file(given):
    ended = python(*given["words"], input=given.get("input"))
    assert ended.stdout == "True [0, 1, 4] 2\n", ended.stderr


def test_launch_names_what_it_cannot_send():
    lock = threading.Lock()
    with pytest.raises(UserError, match="_thread.lock"):
        launch(lambda: lock.locked(), 2)


def fit_custom_optimizer(output, updates, rate, decay=0.0, gamma=None):
    task = Regression()
    optimizer = torch.optim.SGD(task.model.parameters(), rate, weight_decay=decay)
    custom = {"optimizer": optimizer, "scheduler": gamma and lr_scheduler.ExponentialLR(optimizer, gamma)}
    Trainer(task, DataLoader(DATA, 4), output=output, max_updates=updates, execution="eager", **custom).fit()
    return task, optimizer.param_groups[0], (output / "log").read_text()


def test_a_new_rate_on_a_resume_takes_effect(tmp_path):
    plain = Regression()
    optimizer = torch.optim.SGD(plain.model.parameters())
    for update, (rate, batch) in enumerate(zip((0.1, 0.01, 0.01, 0.1), DataLoader(DATA, 4), strict=False), 1):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = plain.loss((plain.model(batch[0]),), batch)
        (loss.total / max(1, loss.count)).backward()
        optimizer.step()
        task, _, log = fit_custom_optimizer(tmp_path, update, rate)
    same_weights(task, plain, 1e-6)
    assert log.count("changes from") == 2 and "lr of group 0 changes from 0.1 to 0.01" in log


def test_a_scheduler_keeps_its_course_on_a_resume_and_the_log_says_so(tmp_path):
    for updates in (1, 2):
        _, _, log = fit_custom_optimizer(tmp_path, updates, 0.1, gamma=0.5)
    assert "no effect" not in log and "changes from" not in log
    _, group, log = fit_custom_optimizer(tmp_path, 3, 0.2, decay=0.01, gamma=0.9)
    assert (group["lr"], group["weight_decay"]) == (0.1 / 8, 0.01)
    assert "no effect: lr of group 0, 0.1 -> 0.2" in log and "gamma of the scheduler, 0.5 -> 0.9" in log


def test_a_dry_run_leaves_the_users_objects_as_they_were(tmp_path):
    task = Regression()
    optimizer = torch.optim.Adam(task.model.parameters(), 0.1)
    custom = {"optimizer": optimizer, "scheduler": lr_scheduler.StepLR(optimizer, 1, 0.5), "max_updates": 2}
    Trainer(task, DATA, DATA, batch_size=4, output=tmp_path / "model", dry_run=True, **custom).fit()
    same_weights(task, Regression())
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 0.1 and custom["scheduler"].last_epoch == 0


class Sampling(Regression):
    def loss(self, outputs, batch):
        return super().loss((outputs[0] + torch.randn(()),), batch)


def test_random_numbers_in_validation_do_not_depend_on_training(tmp_path):
    task = Sampling()
    optimizer = torch.optim.SGD(task.model.parameters(), 0.0)
    trainer = Trainer(task, DATA, DATA, batch_size=4, output=tmp_path, optimizer=optimizer, max_num_epochs=2)
    trainer.fit()
    assert trainer.history[0]["loss-val"] == trainer.history[1]["loss-val"]


def test_sparse_gradients(tmp_path):
    task, data = Regression(), TensorDataset(torch.arange(8), torch.ones(8, 1))
    task.model = nn.Embedding(8, 1, sparse=True)
    custom = {"optimizer": torch.optim.SparseAdam(task.model.parameters(), 0.3), "gradient_clipping_type": "norm"}
    trainer = Trainer(task, data, data, batch_size=4, output=tmp_path, max_num_epochs=4, **custom)
    trainer.fit()
    assert trainer.history[-1]["loss-val"] < trainer.history[0]["loss-val"] / 2


class OpenedInEachProcess(TensorDataset):
    def __getitem__(self, index):
        assert self.is_open
        return super().__getitem__(index)


def open_dataset(_):
    torch.utils.data.get_worker_info().dataset.is_open = True


def test_a_loader_process_finds_the_users_own_dataset(tmp_path):
    loader = DataLoader(OpenedInEachProcess(*DATA.tensors), 4, num_workers=1, worker_init_fn=open_dataset)
    assert Trainer(Regression(), loader, DATA, output=tmp_path, max_updates=2).fit().updates == 2


def test_a_sampler_with_its_own_generator_resumes_exactly(tmp_path):
    def trained(name, updates):
        loader = DataLoader(DATA, 4, shuffle=True, generator=torch.Generator())
        Trainer(Regression(), loader, DATA, output=tmp_path / name, max_updates=updates, checkpoint_interval=4).fit()
        return torch.load(tmp_path / name / f"params.{updates // 4:05d}")

    trained("broken", 8)
    torch.testing.assert_close(trained("broken", 12), trained("whole", 12), rtol=0, atol=0)


def scheduled(folder, make_scheduler, **settings):
    """An epoch has 3 updates."""
    task = Regression()
    optimizer = torch.optim.SGD(task.model.parameters(), 0.05)
    custom = {"optimizer": optimizer, "scheduler": make_scheduler(optimizer), "execution": "eager"}
    return Trainer(task, DATA, DATA, output=folder, batch_size=8, **custom, **settings)


@pytest.mark.parametrize(
    ("interval", "steps", "advice"), [("update", 6, "max_updates=6"), ("epoch", 2, "max_num_epochs=2")]
)
def test_a_run_is_no_longer_than_a_scheduler_that_ends_at_0(tmp_path, interval, steps, advice):
    def fit(name, **settings):
        def linear(optimizer):
            return lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps))

        return scheduled(tmp_path / name, linear, scheduler_interval=interval, **settings).fit()

    for dry_run in (True, False):
        with pytest.raises(UserError, match=advice):
            fit("a", max_num_epochs=3, dry_run=dry_run)
    assert fit("a", max_num_epochs=2).new_updates == 6
    with pytest.raises(UserError, match=advice):
        fit("a", max_num_epochs=3)
    # Without a limit, the scheduler's end is the run's.
    assert fit("b").updates == 6 and not fit("b").trained


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 3),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer,
            [lr_scheduler.LambdaLR(optimizer, lambda step: step / 3), lr_scheduler.PolynomialLR(optimizer, 6)],
            [3],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call")
def test_looking_ahead_leaves_a_scheduler_as_it_was(tmp_path, make_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.05)
    scheduler, rates = make_scheduler(optimizer), []
    for _ in range(9):
        scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
    trainer = scheduled(tmp_path, make_scheduler, max_updates=9, checkpoint_interval=1)
    trainer.fit()
    assert [row["learning-rate"] for row in trainer.history] == rates


def test_load_says_what_a_trainers_folder_is(tmp_path):
    Trainer(Regression(), DATA, output=tmp_path, batch_size=8, max_updates=1, execution="eager").fit()
    with pytest.raises(UserError, match="Trainer.*load_state_dict"):
        load(tmp_path)

import contextlib
import errno
import os
import pickle
import re
import shutil
from unittest import mock

import pytest
import torch
from torch import nn

from sockeye_like import Interrupted, Loss, RunFailed, Trainer, UserError, load
from sockeye_like.train import train
from sockeye_like.training.step import TrainingStep
from test.helpers import disks, hf_text
from test.helpers.custom_models import POINTS, Regression, dataset, fit
from test.helpers.faults import signalled_after
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FineTuningRun
from test.helpers.processes import rank, succeed
from test.helpers.runs import NO_DROPOUT, assert_close_run, assert_same_run
from test.helpers.tracing import without_inductor
from test.helpers.training import FLAT, resumed_at, rolled_back_to

FSDP = "--parallel fsdp"
#: Adam would turn rounding in a gradient near zero into a whole step.
STEADY = "--optimizer-eps 0.001"
#: No checkpoint after the first improves, so every second one reduces the learning rate and rolls back.
EVERYTHING = (
    f"{STEADY} --max-updates 12 --checkpoint-interval 3 --optimized-metric flat --decode-and-evaluate 1 "
    "--ema-decay 0.9 --learning-rate-reduce-num-not-improved 2 --gradient-clipping-type norm --average-best 2"
)


def launch(*launches):
    """Each is the words of a command, and perhaps the update after which it is stopped."""
    for words, *stop in launches:
        with signalled_after(stop[0] if stop and not rank() else -1), contextlib.suppress(Interrupted):
            train(words, metrics=FLAT * ("flat" in words))


@pytest.mark.long
def test_it_gives_ddps_model_and_resumes_exactly(run):
    """Three workers divide no matrix evenly, and the last update of an epoch is short of batches."""
    plain, unbroken, flags = run.beside("plain"), run.beside("unbroken"), f"{EVERYTHING} {FSDP} --update-interval 2"
    launch([plain.words(f"{EVERYTHING} --update-interval 6")])
    succeed(3, launch, [unbroken.words(flags)], *([run.words(flags), stop] for stop in (4, 7, 99)))
    assert "eager, then FSDP over gloo, in 3 shards" in run.log
    assert resumed_at(run) == [4, 7] and 1 in rolled_back_to(run)
    assert_same_run(run, unbroken)
    assert_close_run(run, plain)
    torch.testing.assert_close(run.weights("params.average"), plain.weights("params.average"), rtol=1e-4, atol=1e-5)
    assert run.weights()["output.weight"].data_ptr() != 0 and load(run.folder).translate(["a b"])
    assert (run.folder / "params.best").stat().st_size == pytest.approx(
        (plain.folder / "params.best").stat().st_size, 0.02
    )
    assert {path.stem for path in (run.folder / "training_state").glob("*.shards")} == {
        path.stem for path in (run.folder / "training_state").glob("*.pt")
    }


@pytest.mark.long
def test_a_run_resumes_on_other_numbers_of_workers_and_without_sharding(run):
    plain = run.beside("plain")
    launch([plain.words(f"{EVERYTHING} --update-interval 6")])
    launch([run.words(f"{EVERYTHING} --update-interval 6"), 2])
    succeed(2, launch, [run.words(f"{EVERYTHING} {FSDP} --update-interval 3"), 4])
    succeed(
        3, launch, *([run.words(f"{EVERYTHING} {kind} --update-interval 2"), at] for kind, at in ((FSDP, 7), ("", 10)))
    )
    succeed(2, launch, [run.words(f"{EVERYTHING} {FSDP} --update-interval 3"), 11])
    launch([run.words(f"{EVERYTHING} --update-interval 6")])
    assert resumed_at(run) == [2, 4, 7, 10, 11]
    assert_close_run(run, plain)


VARIANTS = {
    "checkpointing": "--activation-checkpointing --gradient-clipping-type abs --gradient-clipping-threshold 0.01",
    "recurrent": "--encoder rnn --decoder rnn --optimizer sgd --momentum 0.9 --r-drop 1",
    "autocast": "--amp --amp-dtype bfloat16 --optimizer sgd",
    "half weights": "--amp --amp-dtype bfloat16 --amp-level O2 --optimizer sgd",
    "compiled": f"--execution compile --optimizer sgd {NO_DROPOUT}",
}


def pack_as_cudnn(layer):
    for weight in layer.parameters():
        weight.data = weight.data.clone()


def train_variants(run):
    with (
        without_inductor(),
        mock.patch.object(nn.RNNBase, "flatten_parameters", pack_as_cudnn),
    ):
        for name, flags in VARIANTS.items():
            train(run.beside(name).words(f"{STEADY} {flags} {FSDP} --max-updates 3"))


@pytest.mark.long
def test_precisions_and_ways_of_running(run):
    succeed(2, train_variants, run)
    for name, flags in VARIANTS.items():
        plain = run.beside(f"plain {name}")
        plain.train(f"{STEADY} {flags} --max-updates 3 --update-interval 2 --execution eager")
        start, tolerance = plain.weights("params.00000"), 0.05 if "--amp" in flags else 1e-3
        found, expected = (
            torch.cat([(each_run.weights()[key] - start[key]).flatten() for key in start])
            for each_run in (run.beside(name), plain)
        )
        assert (found - expected).norm() < tolerance * expected.norm(), name
    assert "in fixed shapes, then FSDP" in run.beside("compiled").log


def overflow_in_one_shard(words):
    from sockeye_like.training.distributed.fsdp import FullySharded

    take, scales = FullySharded._take_gradients, []

    def spoiled(self):
        if rank() and len(scales) == 1:
            next(iter(self._sharded.values())).grad.to_local()[0] = torch.inf
        take(self)

    update = TrainingStep.update

    def watched(self, *given):
        result = update(self, *given)
        scales.append((result.applied, result.loss_scale))
        return result

    with (
        mock.patch.object(FullySharded, "_take_gradients", spoiled),
        mock.patch.object(TrainingStep, "update", watched),
    ):
        train(words)
    assert scales == [(True, 65536), (False, 32768), (True, 32768)], scales


@pytest.mark.long
def test_an_overflow_in_one_shard_lowers_the_loss_scale_on_all(run):
    succeed(2, overflow_in_one_shard, run.words(f"{FSDP} --amp --amp-dtype float16 --max-updates 3"))


def holding_little(words):
    from sockeye_like.training.distributed.fsdp import FullySharded

    place, update, seen = FullySharded.place, TrainingStep.update, {}

    def placing(self, job, precision):
        large = [
            parameter for parameter in job.task.model.parameters() if parameter.requires_grad or parameter.ndim > 1
        ]
        assert rank() or not any(parameter.is_meta for parameter in large)
        assert not rank() or all(
            parameter.is_meta for name, parameter in job.task.model.named_parameters() if "embed" in name
        )
        seen["whole"] = sum(parameter.numel() for parameter in job.task.model.parameters())
        place(self, job, precision)

    def updating(self, *given):
        assert sum(parameter.numel() for parameter in self._model.parameters()) < 0.6 * seen["whole"]
        return update(self, *given)

    def callback(event):
        assert not rank()
        torch.testing.assert_close(
            event.model.state_dict(), torch.load(event.params_path, weights_only=True), rtol=0, atol=0
        )
        seen["called"] = True

    with mock.patch.object(FullySharded, "place", placing), mock.patch.object(TrainingStep, "update", updating):
        train(words, callbacks=[callback])
    assert seen.get("called", False) == (not rank())


@pytest.mark.long
def test_only_the_primary_builds_weights_and_its_callbacks_get_the_whole_model(trained, run):
    plain, flags = run.beside("plain"), f"{STEADY} --finetune {trained.folder} --max-updates 2"
    flags += " --transformer-model-size 32 --transformer-attention-heads 4"
    succeed(2, holding_little, run.words(f"{flags} {FSDP}"))
    plain.train(f"{flags} --update-interval 2")
    assert_close_run(run, plain)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("nllb", "--extend-vocab"),
        ("t5", "--lora-rank 2 --activation-checkpointing"),
        ("mt5", ""),
    ],
)
def test_a_pretrained_model(tmp_path, family, flags):
    run = FineTuningRun(hf_text.write_corpus(tmp_path), tmp_path / "model")
    plain, parent = run.beside("plain"), hf_text.build(hf_text.FAMILIES[family], tmp_path / family)
    flags += f" {STEADY} --finetune {parent} {ENGLISH_TO_GERMAN} --max-updates 3 --decode-and-evaluate 1 {FSDP}"
    succeed(2, launch, [run.words(flags), 1], [run.words(flags)])
    plain.train(f"{flags} --update-interval 2")
    assert re.search("--parallel.*torchrun", plain.log)
    torch.testing.assert_close(run.weights(), plain.weights(), rtol=1e-4, atol=1e-5)
    if "lora" in flags:
        torch.testing.assert_close(run.weights("params.base"), plain.weights("params.base"), rtol=0, atol=0)


def on_two_machines(*launches):
    from sockeye_like.training.distributed import fsdp

    def sharded(*given, mesh, **more):
        """With torch's own timeout, a long checkpoint on the primary would end the job."""
        for group in mesh.get_all_groups():
            assert group._get_backend(torch.device("cpu")).options._timeout == fsdp.COLLECTIVE_TIMEOUT
        return fully_shard(*given, mesh=mesh, **more)

    fully_shard = fsdp.fully_shard
    with mock.patch.multiple(fsdp, _machine=lambda: str(rank() // 2), fully_shard=sharded):
        launch(*launches)


@pytest.mark.long
def test_sharding_within_machines(run):
    plain, flags = run.beside("plain"), f"{STEADY} --max-updates 4 --gradient-clipping-type norm"
    hybrid = run.words(f"{flags} {FSDP} --hybrid-shard --update-interval 2")
    succeed(4, on_two_machines, [hybrid, 2], [hybrid])
    plain.train(f"{flags} --update-interval 8 --execution eager")
    assert "in 2 shards on each of 2 machines" in run.log
    assert_close_run(run, plain)


@pytest.mark.long
def test_a_damaged_shard_falls_back_to_the_spare(run):
    flags = f"{FSDP} --max-updates 10 --checkpoint-interval 2"
    succeed(2, launch, [run.words(flags), 4])
    states, other = run.folder / "training_state", run.beside("other")
    shutil.copytree(run.folder, other.folder, symlinks=True)
    file = next(run.states()[-1].with_suffix(".shards").glob("*2-*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert all(path.suffix in (".json", ".safetensors") for path in states.glob("*.shards/*"))
    succeed(2, launch, [run.words(flags)], [other.words(flags)])
    assert re.search(f"{file.name}.*checksum", run.log) and resumed_at(run) == [2]
    assert_same_run(run, other)


def with_a_full_disk(words):
    full = mock.patch("safetensors.torch.save", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full if rank() else contextlib.nullcontext(), pytest.raises(RunFailed, match="No space left"):
        train(words)


@pytest.mark.long
def test_a_full_disk_on_one_worker_commits_nothing(run):
    flags = f"{FSDP} --checkpoint-interval 2 --max-updates"
    succeed(2, launch, [run.words(f"{flags} 2")])
    succeed(2, with_a_full_disk, run.words(f"{flags} 4"))
    assert len(run.states()) == 1
    run.train(f"{flags} 4")
    assert run.column("updates") == [2, 4]


def without_fsync(words):
    with mock.patch.object(os, "fsync", disks.failing(errno.EINVAL)):
        train(words)


@pytest.mark.long
def test_a_disk_without_fsync(run):
    succeed(2, without_fsync, run.words(f"{FSDP} --max-updates 1"))
    assert run.log.count("support fsync") == 1 and len(run.states()) == 1


class Branching(nn.Module):
    """A batch uses one of two heads, and none the third."""

    def __init__(self, skips_layers=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))
        self.one, self.other, self.idle = (nn.Linear(3, 1) for _ in range(3))
        self.skips_layers = skips_layers

    def forward(self, points):
        branch = bool(points[0, 0] > 0)
        for layer in self.layers[self.skips_layers and rank() :]:
            points = layer(points)
        return (self.one if branch else self.other)(points)


def with_adagrad(output, **settings):
    torch.manual_seed(rank())
    model = Branching()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, weight_decay=0.1, initial_accumulator_value=0.1)
    data = torch.utils.data.DataLoader(dataset(POINTS), 4), dataset(POINTS)
    Trainer(Regression(model), *data, output=output, optimizer=optimizer, max_updates=6, **settings).fit()
    return model


def train_custom_models(folder):
    torch.save(with_adagrad(folder / "sharded", parallel="fsdp").state_dict(), folder / f"weights.{rank()}")
    torch.manual_seed(0)
    task = Regression(nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 1)))
    for dry_run in (True, False):
        settings = {"batch_size": 4, "max_updates": 2, "parallel": "fsdp", "dry_run": dry_run}
        Trainer(task, dataset(POINTS), output=folder / "twice", **settings).fit()
        assert type(task.model) is nn.Sequential and task.model(POINTS).isfinite().all()
        assert pickle.dumps(task.model)
    with pytest.raises(UserError, match="cannot use Adafactor"):
        optimizer = torch.optim.Adafactor(task.model.parameters())
        Trainer(task, dataset(POINTS), output=folder / "refused", optimizer=optimizer, **settings).fit()
    with pytest.raises(UserError, match="fsdp.*layers"):
        fit(lambda: Branching(skips_layers=True), folder / "skipping", parallel="fsdp")


@pytest.mark.long
def test_a_custom_model_and_optimizer(tmp_path):
    succeed(2, train_custom_models, tmp_path)
    expected = with_adagrad(tmp_path / "plain", update_interval=2).state_dict()
    for number in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"weights.{number}", weights_only=True), expected)


class Heads(nn.Module):
    """Every batch runs both heads, and `choose` makes the output of their results."""

    def __init__(self, choose):
        super().__init__()
        self.heads = nn.ModuleList(nn.ModuleDict({"head": nn.Sequential(nn.Linear(3, 1))}) for _ in range(2))
        self.choose = choose

    def forward(self, points):
        return self.choose([head["head"](points) for head in self.heads])


class Gaussian(nn.Linear):
    def forward(self, points):
        return torch.distributions.Normal(super().forward(points), 1.0)


def changing_views():
    """On three axes, a linear layer returns a view."""
    layers = [layer for size in (3, 3, 1) for layer in (nn.Linear(3, size), nn.ELU(inplace=True))]
    return nn.Sequential(nn.Unflatten(1, (1, 3)), *layers, nn.Flatten())


def train_with_unusual_outputs(folder):
    fit(changing_views, folder / "views", parallel="fsdp")
    fit(lambda: Heads(lambda results: results[0]), folder / "sharded", parallel="fsdp")
    with pytest.raises(UserError, match="fsdp.*loss"):
        fit(lambda: Heads(lambda results: results[rank()]), folder / "mixed", parallel="fsdp")
    likelihood = mock.patch.object(Regression, "loss", lambda _, out, batch: Loss(-out[0].log_prob(batch[1]).sum(), 4))
    with likelihood, pytest.raises(UserError, match="fsdp.*tensors"):
        fit(lambda: Gaussian(3, 1), folder / "opaque", parallel="fsdp")


@pytest.mark.long
def test_a_backward_pass_that_fsdp_cannot_follow_is_refused(tmp_path):
    succeed(2, train_with_unusual_outputs, tmp_path)
    expected = fit(lambda: Heads(lambda results: results[0]), tmp_path / "plain", update_interval=2, execution="eager")
    torch.testing.assert_close(torch.load(tmp_path / "sharded/params.best", weights_only=True), expected.state_dict())
    expected = fit(changing_views, tmp_path / "plain views", update_interval=2, execution="eager")
    torch.testing.assert_close(torch.load(tmp_path / "views/params.best", weights_only=True), expected.state_dict())


class Normalized(nn.Module):
    """One norm is a layer by itself, and so runs again under activation checkpointing. The other is frozen."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh()])
        self.frozen, self.output = nn.BatchNorm2d(4).requires_grad_(False), nn.Linear(4, 1)

    def forward(self, states):
        for layer in self.layers:
            states = layer(states)
        return self.output(self.frozen(states[:, :, None, None]).flatten(1))


def with_batch_norm_at_level_o2(folder):
    half = {"amp": True, "amp_dtype": "bfloat16", "amp_level": "O2", "optimizer": "sgd", "initial_learning_rate": 0.1}
    expected = fit(Normalized, folder / "ddp", **half, execution="eager")
    assert expected.layers[1].num_batches_tracked == 4

    def callback(event):
        assert not any("forward" in vars(module) for module in event.model.modules())

    variants = {"plain": {}, "again": {"activation_checkpointing": True}, "compiled": {"execution": "compile"}}
    for name, more in variants.items():
        with without_inductor():
            model = fit(Normalized, folder / name, **half, **more, parallel="fsdp", callbacks=[callback])
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=2e-3, rtol=0.01)
        assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.long
def test_batch_norm_with_half_precision_weights(tmp_path):
    succeed(2, with_batch_norm_at_level_o2, tmp_path)
    assert "Execution: compiled" in (tmp_path / "compiled/log").read_text()


def loading_for_a_gpu(folder):
    from torch.distributed.device_mesh import DeviceMesh

    from sockeye_like.training.distributed import shards
    from sockeye_like.training.distributed.workers import Workers

    torch.distributed.init_process_group("gloo")
    group, whole = torch.distributed.group.WORLD, torch.arange(6.0).view(3, 2)
    on_cpus, on_gpus = (DeviceMesh.from_group(group, kind) for kind in ("cpu", "cuda"))
    rows = whole[shards.local_rows(3, on_cpus)]
    state = {"weight": shards.as_sharded(rows, whole.shape, on_cpus)}
    references = shards.save(state, folder, Workers(torch.device("cpu"), rank(), 2, group))
    loaded = shards.load(references, folder, on_gpus)["weight"]
    assert loaded.shape == whole.shape and loaded.to_local().is_cpu and loaded.to_local().equal(rows)


@pytest.mark.long
def test_a_state_that_is_read_takes_no_memory_of_a_gpu(tmp_path):
    succeed(2, loading_for_a_gpu, tmp_path)


@pytest.mark.parametrize(
    ("flags", "named"), [("--optimizer muon", "muon"), ("--apex-amp", "--apex-amp"), ("--execution trace", "trace")]
)
def test_what_cannot_be_sharded_is_refused_by_name(run, flags, named):
    with pytest.raises(UserError, match=f"--parallel fsdp.*{named}"):
        run.train(f"{FSDP} {flags}")

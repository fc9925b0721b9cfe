"""Translation and language models. Each precision, optimizer and kind of layer comes at least once."""

from unittest import mock

import pytest
import torch
from torch.autograd import Variable

from sockeye_like import load
from sockeye_like.device.torch_compat import step_if
from sockeye_like.losses.cross_entropy import Smoothing, output_layer_loss
from sockeye_like.losses.sampled_softmax import ClassSampler
from sockeye_like.tasks.text.task import TranslationTask
from sockeye_like.training.distributed.ddp import DataParallel
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.optim import muon
from sockeye_like.training.reporting.monitor import Monitor
from test.helpers.faults import nan_gradients
from test.helpers.modifications import RESEARCH, add_adapters
from test.helpers.runs import NO_DROPOUT, LanguageModelRun, Run, assert_close_run, write_corpus
from test.helpers.text_runs import ALL_WAYS, flags_for, write_factored
from test.helpers.tiny_models import tiny_model
from test.second_device import events
from test.second_device.backend import DEVICE, module
from test.second_device.watching import (
    BFLOAT16,
    FLOAT16,
    O2,
    WAITS_IN_APEX,
    assert_waits,
    train_and_resume,
    watched_updates,
)

LINES = ["a b c", "d e", "h"]
MODERN = "--transformer-positional-embedding-type rotary --transformer-norm rms --transformer-key-value-heads 1"
TRAININGS = {
    "float32": "--update-interval 2 --ema-decay 0.9 --gradient-clipping-type norm --decode-and-evaluate 2",
    "autocast in bfloat16": f"{BFLOAT16} --optimizer muon {MODERN} --decoder rnn --r-drop 1",
    "autocast in float16": f"{FLOAT16} --optimizer sgd --momentum 0.9 --decoder ssru_transformer --lhuc all",
    "O2 in bfloat16": f"{BFLOAT16} {O2} --optimizer adamw --activation-checkpointing --gradient-clipping-type abs",
    "O2 in float16": f"{FLOAT16} {O2} --optimizer muon --ema-decay 0.9 --decoder rnn --rnn-cell-type gru",
    "Apex": "--apex-amp --update-interval 2 --decoder rnn --fixed-param-strategy all_except_decoder",
}
SEARCHES = [
    {"greedy": True},
    {"beam_size": 3, "batch_size": 3, "prevent_unk": True, "target_prefixes": ["B", "", "A C"]},
    {"beam_size": 2, "beam_search_stop": "first", "brevity_penalty_type": "constant"},
    {"beam_size": 2, "sample": 4, "top_p": 0.9, "temperature": 0.7, "seed": 1},
]


def assert_decodes_as_the_cpu_does(folders, lines, searches, **loading):
    ours, theirs = (load(folders, use_cpu=use_cpu, **loading) for use_cpu in (False, True))
    for search in searches:
        with events.recording() as recording:
            found = ours.nbest(lines, 1, max_output_length=4, **search)
        assert recording.kernels
        for (result,), (other,) in zip(found, theirs.nbest(lines, 1, max_output_length=4, **search), strict=True):
            assert (result.text, result.factors) == (other.text, other.factors)
            assert result.score == pytest.approx(other.score, abs=1e-4)
    return ours, theirs


@pytest.mark.parametrize("name", TRAININGS)
def test_translation_trains_resumes_and_decodes_without_an_early_wait(run, name):
    recordings = train_and_resume(run, TRAININGS[name])
    assert_waits(recordings, WAITS_IN_APEX if name == "Apex" else ())
    assert_decodes_as_the_cpu_does(run.folder, LINES, [{"beam_size": 2, "batch_size": 3}])
    expected = {
        "autocast in bfloat16": {"lstm in torch.bfloat16"},
        "O2 in float16": {"gru in torch.float16"},
        "Apex": {"lstm in torch.float16"},
    }
    assert recordings[-1].notes == (set() if name == "float32" else {"other attention", *expected.get(name, ())})


@pytest.mark.parametrize("flags", [BFLOAT16, "--apex-amp --execution eager"])
def test_a_modified_model_with_custom_losses(run, flags):
    with watched_updates() as recordings:
        run.train(f"--max-updates 3 {flags}", **RESEARCH)
    assert_waits(recordings, () if flags == BFLOAT16 else WAITS_IN_APEX)
    assert_decodes_as_the_cpu_does(run.folder, LINES, [{"beam_size": 2}], modify_model=add_adapters)


def test_factors(tmp_path):
    run = Run(write_factored(tmp_path, 52), tmp_path / "model")
    assert_waits(train_and_resume(run, f"{flags_for(tmp_path)} {ALL_WAYS} {BFLOAT16} --execution eager"))
    sources, targets = ["a|up|c b|low|b c|up|a"], ["A|up|v b|low|c C|up|c"]
    ours, theirs = assert_decodes_as_the_cpu_does(run.folder, sources, [{"beam_size": 2}])
    assert ours.score(sources, targets) == pytest.approx(theirs.score(sources, targets), abs=1e-4)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    run = Run(write_corpus(folder := tmp_path_factory.mktemp("plain")), folder / "model")
    run.train(f"{NO_DROPOUT} --max-updates 4 --optimizer sgd --momentum 0.9")
    return run


def test_it_trains_the_model_that_the_cpu_does(plain):
    on_cpu = plain.beside("cpu")
    on_cpu.train(f"{NO_DROPOUT} --max-updates 4 --optimizer sgd --momentum 0.9 --use-cpu")
    assert_close_run(plain, on_cpu)
    assert plain.column("max-gpu-memory") == [module.max_memory_allocated()] and on_cpu.column("max-gpu-memory") == [0]


def test_every_search_and_an_ensemble(plain):
    assert_decodes_as_the_cpu_does(plain.folder, LINES, SEARCHES)
    assert_decodes_as_the_cpu_does([plain.folder] * 2, LINES, SEARCHES[:1], ensemble_mode="log_linear")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_decoding_in_half_precision_keeps_away_from_cudnns_attention(plain, dtype):
    model, exact = load(plain.folder, dtype=dtype), load(plain.folder, use_cpu=True)
    with events.recording() as recording:
        assert len(model.translate(LINES, max_output_length=3, batch_size=3)) == len(LINES)
        assert model.score(LINES, LINES) == pytest.approx(exact.score(LINES, LINES), rel=0.05)
    assert recording.notes == {"other attention"} and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_language_model_alone_and_fused(plain, tmp_path):
    run = LanguageModelRun(plain.corpus / "train.trg", tmp_path / "lm")
    flags = f"--target-vocab {plain.folder}/vocab.trg.0.json {FLOAT16} --optimizer adamw"
    assert_waits(train_and_resume(run, flags))
    assert_decodes_as_the_cpu_does(run.folder, ["A B", ""], SEARCHES[:1])
    assert_decodes_as_the_cpu_does(plain.folder, LINES, SEARCHES[1:2], lm=run.folder, lm_weight=0.5)


@pytest.mark.parametrize("optimizer", ["adam", "muon", "sgd --momentum 0.9"])
def test_the_device_itself_skips_an_update_whose_gradient_is_not_finite(run, optimizer):
    """The first is skipped too, when an optimizer makes its state. --deterministic fills fresh memory with NaN."""
    flags = f"--optimizer {optimizer} --weight-decay 0.1 --max-updates 4 --checkpoint-interval 1 --deterministic"
    with nan_gradients(lambda update: update in (1, 3)), watched_updates() as recordings:
        run.train(f"{flags} --keep-initializations")
    assert_waits(recordings)
    weights = [torch.cat([tensor.flatten() for tensor in run.weights(f"params.{at:05d}").values()]) for at in range(5)]
    assert [torch.equal(*pair) for pair in zip(weights, weights[1:], strict=False)] == [True, False, True, False]
    assert weights[-1].isfinite().all()


def test_a_search_waits_once_a_step(plain, command, tmp_path):
    command(f"lexicon create -m {plain.folder} -s {plain.corpus}/train.src -t {plain.corpus}/train.trg -o {tmp_path}/l")
    for lexicon in (None, tmp_path / "l"):
        model, _ = assert_decodes_as_the_cpu_does(plain.folder, LINES, SEARCHES[1:2], restrict_lexicon=lexicon)
        with events.recording() as recording:
            model.translate(LINES, max_output_length=4, target_prefixes=["B C A B", "", "A C"])
        # One more is for the source.
        assert len(recording.waits) <= 5 + 1, recording.waits


def test_a_student_with_vocabulary_selection(plain, run):
    assert_waits(train_and_resume(run, f"--teacher-model {plain.folder} --neural-vocab-selection logit_max {BFLOAT16}"))
    assert_decodes_as_the_cpu_does(run.folder, LINES, SEARCHES[1:2])


def test_muon_launches_under_200_kernels_for_six_and_six_layers():
    model = tiny_model(num_layers=6, transformer_feed_forward_num_hidden=64).to(DEVICE)
    matrices = muon.matrices_outside(model, [model.output])
    optimizer = muon.BatchedMuon(matrices)
    for matrix in matrices:
        matrix.grad = torch.ones_like(matrix)
    optimizer.step()
    with events.recording() as recording:
        step_if(optimizer, torch.ones((), dtype=torch.bool, device=DEVICE))
    assert len(matrices) == 66 and recording.kernels.total() < 200 and not recording.waits


def test_a_gpu_without_bfloat16_gets_float16(run, monkeypatch):
    monkeypatch.setattr(module, "has_bfloat16", False)
    run.train("--amp --max-updates 1 --optimizer muon")
    assert "float16 with loss scaling" in run.log


def test_the_wait_for_other_workers_is_timed_on_the_device(run, monkeypatch):
    """DDP cannot run on this device. In its place, an exchange of 40 kernels follows each backward pass."""

    class Exchanging(DataParallel):
        def __init__(self, workers, compression):
            super().__init__(Workers(workers.device, count=2), compression)

        def wrap(self, module):
            self._ddp = module
            return module

        def backward(self, loss, synchronize):
            bucket = mock.Mock(buffer=lambda: torch.zeros(1, device=DEVICE))
            loss.register_hook(
                lambda _: Variable._execution_engine.queue_callback(lambda: self._all_reduce(None, bucket))
            )
            super().backward(loss, synchronize)

    def all_reduce(tensor, **_):
        for _ in range(40):
            tensor.add_(1)
        return mock.Mock()

    waited, record = [], Monitor.record
    monkeypatch.setattr("sockeye_like.training.run.DataParallel", Exchanging)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(
        Monitor,
        "record",
        lambda monitor, result, *more: waited.append(result.wait_seconds) or record(monitor, result, *more),
    )
    with watched_updates() as recordings:
        run.train("--max-updates 3")
    assert waited == [0.04] * 3
    assert_waits(recordings)


def test_a_planted_mix_of_devices_fails_here_and_not_on_the_cpu(run, monkeypatch):
    loss = TranslationTask.loss
    monkeypatch.setattr(TranslationTask, "loss", lambda task, out, batch: loss(task, [out[0] * torch.ones(16)], batch))
    run.beside("cpu").train("--max-updates 1 --use-cpu")
    with pytest.raises(RuntimeError, match="same device"):
        run.train("--max-updates 1")


@pytest.mark.parametrize(("r_drop", "samples"), [(0.0, 0), (2.0, 0), (0.0, 99)])
def test_a_vocabulary_that_is_padded_or_sampled_whole_gives_the_cpus_loss(r_drop, samples):
    layer, states, labels = torch.nn.Linear(6, 11), torch.randn(8, 6), torch.randint(11, (4 if r_drop else 8,))
    results, sampler = [], ClassSampler(torch.arange(11), samples) if samples else None
    for device in ("cpu", DEVICE):
        hidden = states.to(device).detach().requires_grad_()
        loss = output_layer_loss(hidden, layer.to(device), labels.to(device), Smoothing(0.1), r_drop, sampler=sampler)
        results.append([loss.total, loss.nll, *torch.autograd.grad(loss.total, [hidden, *layer.parameters()])])
    torch.testing.assert_close([tensor.cpu() for tensor in results[1]], results[0])

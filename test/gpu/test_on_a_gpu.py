"""Run by ``make test-gpu``. Everywhere else the tests hide the GPU, and these are skipped."""

import warnings

import pytest
import torch

from sockeye_like import Interrupted, load
from sockeye_like.runtime import cuda
from sockeye_like.training.step import TrainingStep
from test.faults import signalled_after
from test.processes import finish, on_one_machine, torchrun
from test.runs import LEARNING, NO_DROPOUT, Run, assert_close_run, write_corpus
from test.tasks.speech.conftest import OBJECTIVES, SpeechRun
from test.tasks.speech.conftest import write_corpus as write_recordings
from test.tiny_models import tiny_model, tokens
from test.tracing import trace
from test.training.test_precision import HALF

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU: make test-gpu")


@pytest.mark.parametrize("flags", ["", *HALF, "--amp --optimizer muon", "--amp --activation-checkpointing"])
def test_a_tiny_model_learns_the_task(tmp_path, flags):
    run = Run(write_corpus(tmp_path, pairs=1500), tmp_path / "model")
    run.train(f"{LEARNING} {flags}")
    assert "device cuda:0" in run.log and run.column("accuracy-val")[-1] > 97


def test_a_trace_equals_the_eager_model_on_other_shapes(tracer):
    model = tiny_model().cuda()
    traced = trace(model, (tokens(5, 5).cuda(), tokens(5, 5).cuda()))
    results = []
    for module in (traced, model):
        torch.manual_seed(1)
        (hidden,) = module(tokens(40, 3, 17).cuda(), tokens(9, 40, 2).cuda())
        results.append((hidden, torch.autograd.grad(hidden[..., 0].sum(), list(model.encoder.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_the_gpu_trains_the_model_that_the_cpu_does(run):
    on_cpu, flags = run.beside("cpu"), f"{NO_DROPOUT} --max-updates 5 --optimizer sgd"
    run.train(f"{flags} --tf32 false")
    on_cpu.train(f"{flags} --use-cpu")
    assert_close_run(run, on_cpu)


def test_one_rank_over_nccl(run):
    alone, flags = run.beside("alone"), "--max-updates 6 --update-interval 2 --optimizer sgd"
    with torchrun(*on_one_machine(1), "-m", "sockeye_like.train", *run.words(flags)) as agent:
        status, output = finish(agent)
    assert status == 0 and "DDP over NCCL" in output, output
    alone.train(flags)
    assert_close_run(run, alone)


@pytest.mark.parametrize("precision", ["", *HALF])
def test_a_resumed_run_equals_an_unbroken_one(run, precision):
    unbroken, flags = run.beside("unbroken"), f"--max-updates 12 --deterministic {precision}"
    unbroken.train(flags)
    with signalled_after(7), pytest.raises(Interrupted):
        run.train(flags)
    run.train(flags)
    for one, other in zip(run.weights().values(), unbroken.weights().values(), strict=True):
        assert torch.equal(one, other)
    assert run.column("perplexity-val") == unbroken.column("perplexity-val")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_decoding_agrees_with_the_cpu(trained, dtype):
    lines = (trained.corpus / "val.src").read_text().splitlines()
    assert load(trained.folder, dtype=dtype).translate(lines) == load(trained.folder, use_cpu=True).translate(lines)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_resumed_speech_run_equals_an_unbroken_one(tmp_path, objective):
    run = SpeechRun(write_recordings(tmp_path, 24), tmp_path / "model")
    unbroken = run.beside("unbroken")
    flags = f"--objective {objective} {OBJECTIVES[objective]} --speed-perturbation 0.1 --time-masks 1 --deterministic"
    for one, updates in ((unbroken, 10), (run, 5), (run, 10)):
        one.train(f"{flags} --max-updates {updates}")
    torch.testing.assert_close(run.weights(), unbroken.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("cell", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_take_autocasts_type(cell):
    undo = cuda.recurrent_layers_follow_autocast(torch.device("cuda"))
    try:
        with torch.autocast("cuda", torch.bfloat16):
            assert cell(8, 8).cuda()(torch.ones(3, 2, 8).cuda())[0].dtype == torch.bfloat16
    finally:
        undo()


@pytest.mark.parametrize("flags", ["", "--amp --optimizer muon", "--amp --amp-dtype float16 --optimizer sgd"])
def test_cuda_itself_reports_no_more_waits_than_the_second_device(run, monkeypatch, flags):
    update, counts = TrainingStep.update, []

    def counted(*arguments):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = update(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchronizing" in str(one.message) for one in caught))
        return result

    monkeypatch.setattr(TrainingStep, "update", counted)
    run.train(f"{flags} --max-updates 3")
    assert 0 < counts[-1] <= 5

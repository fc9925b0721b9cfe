import pytest
import torch

from sockeye_like import RunFailed, load
from sockeye_like.tasks.text.task import TranslationTask
from test.helpers.faults import nan_gradients
from test.helpers.processes import python
from test.helpers.runs import LEARNING, Run, write_corpus
from test.helpers.training import HALF


@pytest.mark.long
@pytest.mark.parametrize("precision", [HALF[0], HALF[-1]])
def test_a_tiny_model_learns_the_task(tmp_path, precision):
    run = Run(write_corpus(tmp_path, pairs=1500), tmp_path / "model")
    run.train(f"{LEARNING} {precision}")
    unseen = write_corpus(tmp_path / "unseen", pairs=100, seed=1)
    outputs = load(run.folder).translate((unseen / "train.src").read_text().splitlines())
    references = (unseen / "train.trg").read_text().splitlines()
    assert sum(output == reference for output, reference in zip(outputs, references, strict=True)) >= 97
    assert {tensor.dtype for tensor in run.weights().values()} == {torch.float32}


@pytest.mark.parametrize("precision", HALF)
def test_the_gradient_is_float32s_up_to_rounding(run, precision):
    half = run.beside("half")
    flags = "--max-updates 1 --update-interval 2 --optimizer sgd --initial-learning-rate 1"
    run.train(flags)
    half.train(f"{flags} {precision}")
    start = run.weights("params.00000")
    exact, rounded = (
        torch.cat([(each_run.weights()[name] - start[name]).flatten() for name in start]) for each_run in (run, half)
    )
    assert 0 < (rounded - exact).norm() / exact.norm() < (0.15 if "bfloat16" in precision else 0.05)


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_lstm_trains_in_a_type_that_the_cpu_lacks(run, monkeypatch, dtype):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    script = "from sockeye_like.device import torch_compat as compat; compat.cpu_has = lambda _: False; "
    script += "from sockeye_like.train import main; main()"
    result = python("-c", script, *run.words(f"--decoder rnn --amp --amp-dtype {dtype} --max-updates 2"))
    assert result.returncode == 0 and f"Precision: {dtype}" in run.log, result.stderr


def test_o2_computes_with_half_weights_and_keeps_steps_too_small_for_them(run, monkeypatch):
    loss, seen = TranslationTask.loss, set()

    def watched(self, outputs, batch):
        seen.add((torch.is_grad_enabled(), self.model.output.weight.dtype, outputs[0].dtype))
        return loss(self, outputs, batch)

    monkeypatch.setattr(TranslationTask, "loss", watched)
    run.train("--amp --amp-dtype bfloat16 --amp-level O2 --max-updates 2 --initial-learning-rate 1e-6")
    assert seen == {(True, torch.bfloat16, torch.bfloat16), (False, torch.float32, torch.float32)}
    change = (run.weights()["output.weight"] - run.weights("params.00000")["output.weight"]).abs().max()
    assert 1e-6 < change < 3e-6


@pytest.mark.parametrize(("native", "expected"), [(True, "Precision: bfloat16"), (False, "no bfloat16 instructions")])
def test_auto_follows_the_cpu(run, monkeypatch, native, expected):
    monkeypatch.setattr("sockeye_like.device.devices.cpu_has", lambda _: native)
    run.train("--amp --max-updates 1")
    assert expected in run.log and ("Precision: float32" in run.log) != native


def test_the_loss_scale_at_its_minimum_stops_the_run_and_bfloat16_resumes_it(run):
    flags = "--max-updates 40 --checkpoint-interval 30 --amp --amp-dtype"
    run.train(f"{flags} float16 --max-updates 30")
    with nan_gradients(lambda _: True), pytest.raises(RunFailed, match="below its minimum.*--amp-dtype bfloat16"):
        run.train(f"{flags} float16 --max-updates 99")
    assert run.column("updates") == [30] and all(tensor.isfinite().all() for tensor in run.weights().values())
    assert run.train(f"{flags} bfloat16").updates == 40


def test_weight_files_in_half_precision(run):
    run.train("--max-updates 1 --dtype bfloat16")
    assert {tensor.dtype for tensor in run.weights().values()} == {torch.bfloat16}
    assert len(load(run.folder).translate(["a b"])) == 1

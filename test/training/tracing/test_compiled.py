"""--execution compile against the eager model. `test/second_device/cases_graphs.py` has the CUDA graphs."""

import importlib
import os
import shutil
from unittest import mock

import pytest
import torch

from sockeye_like.train import train
from test.helpers import hf_text
from test.helpers.processes import succeed
from test.helpers.runs import NO_DROPOUT, LanguageModelRun, Run, assert_close_run, assert_same_run, write_corpus
from test.helpers.tracing import without_inductor

STEADY = f"--max-updates 3 --optimizer sgd {NO_DROPOUT}"


def test_it_trains_the_eager_model_and_compiles_nothing_after_its_start(tmp_path):
    run, counts = Run(write_corpus(tmp_path), tmp_path / "model"), []
    flags, eager = f"{STEADY} --max-updates 8 --batch-size 7 --log-interval 1", run.beside("eager")
    with without_inductor() as graphs:
        run.train(f"{flags} --execution compile", update_callbacks=[lambda _: counts.append(len(graphs))])
    eager.train(f"{flags} --execution eager")
    # An encoder layer, a decoder layer and the loss, each in one piece
    assert counts == [3] * 8
    assert "Execution: compiled with torch.compile: the layers and the loss, in fixed shapes" in run.log
    assert_close_run(run, eager)


@pytest.mark.long
def test_a_pretrained_model_trains_its_eager_weights(tmp_path):
    run, parent = hf_text.FineTuningRun(hf_text.write_corpus(tmp_path), tmp_path / "model"), tmp_path / "parent"
    hf_text.build(hf_text.FAMILIES["t5"], parent)
    flags = f"--finetune {parent} {hf_text.ENGLISH_TO_GERMAN} --max-updates 3 --optimizer sgd --lora-rank 2"
    flags += " --transformer-dropout-prepost 0"
    with without_inductor():
        run.train(f"{flags} --execution compile")
    (eager := run.beside("eager")).train(flags)
    assert "in fixed shapes" in run.log
    assert_close_run(run, eager)


def test_it_resumes_to_the_same_bits(run, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    resumed, flags = run.beside("resumed"), "--execution compile --batch-order packed --checkpoint-interval 3"
    for launch, updates in ((resumed, 3), (resumed, 9), (run, 9)):
        launch.train(f"{flags} --max-updates {updates}")
    assert_same_run(run, resumed)


def failing(function, **_):
    def call(*arguments):
        raise RuntimeError("no compiler was found")

    return call


def with_a_wrong_gradient(function, **_):
    def call(*arguments):
        result = function(*arguments)
        return 1.05 * result - 0.05 * result.detach() if isinstance(result, torch.Tensor) else result

    return call


@pytest.mark.parametrize(
    ("compiler", "reason"), [(failing, "no compiler was found"), (with_a_wrong_gradient, "off by")]
)
def test_it_gives_way_to_the_eager_model_with_the_reason(run, monkeypatch, compiler, reason):
    monkeypatch.setattr(torch, "compile", compiler)
    run.train("--max-updates 3 --execution compile")
    (eager := run.beside("eager")).train("--max-updates 3 --execution eager")
    assert reason in run.log and "Execution: eager" in run.log
    assert_same_run(run, eager)


def failing_on_one_worker(words):
    compiler = failing if os.environ["RANK"] == "1" else lambda function, **_: function
    with mock.patch.object(torch, "compile", compiler):
        train(words)


@pytest.mark.long
def test_all_workers_give_way_if_one_does(run):
    succeed(2, failing_on_one_worker, run.words(f"{STEADY} --execution compile"))
    (eager := run.beside("eager")).train(f"{STEADY} --execution eager --update-interval 2")
    assert "no compiler was found" in run.log and "Execution: eager" in run.log
    assert_close_run(run, eager)


def with_inductor(words, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    config = importlib.import_module("torch._inductor.config")
    # Each probe for vector instructions is a process that imports torch, and so is a pool of compilers.
    config.cpp.vec_isa_ok, config.compile_threads = False, 1
    with mock.patch("torch._dynamo.backends.distributed.DDPOptimizer", side_effect=AssertionError("DDPOptimizer ran")):
        train(words)
    assert any(cache.rglob("*.so"))


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_under_ddp_trains_the_eager_model(corpus, tmp_path):
    # A language model has one kind of layer, so that only one is compiled.
    run, flags = (
        LanguageModelRun(corpus / "train.trg", tmp_path / "model"),
        f"--max-updates 3 --optimizer sgd {NO_DROPOUT}",
    )
    eager = run.beside("eager")
    succeed(2, with_inductor, run.words(f"{flags} --execution compile"), tmp_path / "cache")
    eager.train(f"{flags} --execution eager --update-interval 2")
    assert "the layers and the loss, in fixed shapes, then DDP" in run.log
    assert_close_run(run, eager)

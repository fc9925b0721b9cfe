"""CUDA graphs, around layers that are left uncompiled. `test/training/tracing/test_compiled.py` compiles them."""

import dataclasses
from unittest import mock

import pytest
import torch

from sockeye_like.tasks.text.task import TranslationTask
from sockeye_like.training.tracing import compiled
from test.helpers import hf_text
from test.helpers.faults import after_update
from test.helpers.runs import NO_DROPOUT, assert_close_run, assert_same_run
from test.second_device import events, graphs
from test.second_device.backend import DEVICE
from test.second_device.watching import (
    BFLOAT16,
    FLOAT16,
    O2,
    WAITS_IN_APEX,
    assert_waits,
    train_and_resume,
    watched_updates,
)

COMPILE = "--execution compile"
TRAININGS = {
    "packed at O2": f"{BFLOAT16} {O2} --batch-order packed --update-interval 2 --gradient-clipping-type norm",
    "float16": f"{FLOAT16} --r-drop 1 --decoder ssru_transformer",
    # Frozen weights move to other memory at each checkpoint.
    "Apex": "--apex-amp --fixed-param-strategy all_except_decoder",
}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def without_graphs():
    return mock.patch.object(compiled.Compiled, "_replayed", return_value=None)


@pytest.mark.parametrize("name", TRAININGS)
def test_graphs_train_the_bits_that_their_code_does_and_resume_to_them(run, name):
    recordings, plain = train_and_resume(run, f"{COMPILE} {TRAININGS[name]}"), run.beside("plain")
    assert "as CUDA graphs" in run.log and "The compiled model" not in run.log
    assert all(recording.kernels["graph"] for recording in recordings)
    assert_waits(recordings, WAITS_IN_APEX if name == "Apex" else ())
    with without_graphs(), watched_updates():
        plain.train(f"{COMPILE} {TRAININGS[name]} --checkpoint-interval 2 --max-updates 4")
    assert_same_run(run, plain)


def test_a_known_shape_launches_one_graph_and_no_product(run):
    with watched_updates() as recordings:
        run.train(f"{COMPILE} --batch-order packed --batch-size 13 --max-updates 8")
    assert recordings[-1].kernels["graph"] == 1 and not recordings[-1].kernels["mm"]


def test_graphs_train_the_eager_model(run):
    eager, flags = run.beside("eager"), f"--max-updates 4 --update-interval 2 --optimizer sgd {NO_DROPOUT}"
    run.train(f"{flags} {COMPILE}")
    eager.train(f"{flags} --execution eager --use-cpu")
    assert_close_run(run, eager)


def test_an_update_is_skipped_if_its_loss_is_not_finite_though_its_gradient_is(run, monkeypatch):
    addend, masked_loss = torch.zeros((), device=DEVICE), TranslationTask.masked_loss

    def spoiled(*arguments):
        loss = masked_loss(*arguments)
        return dataclasses.replace(loss, total=loss.total + addend)

    monkeypatch.setattr(TranslationTask, "masked_loss", spoiled)
    with after_update(1, lambda: addend.fill_(torch.inf)), after_update(2, addend.zero_):
        run.train(f"{COMPILE} --max-updates 3")
    assert "as CUDA graphs" in run.log and run.log.count("is skipped") == run.log.count("Update 2 is skipped") == 1


def waiting(task, outputs, batch, masked_loss=TranslationTask.masked_loss):
    outputs[0].sum().item()
    return masked_loss(task, outputs, batch)


def replaying_twice(graph, replay=graphs.Graph.replay):
    """The second time has other dropout masks."""
    replay(graph)
    replay(graph)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ((TranslationTask, "masked_loss", waiting), "not permitted when stream is capturing"),
        ((graphs.Graph, "replay", replaying_twice), "is off by"),
    ],
)
def test_graphs_that_fail_or_differ_give_way(run, monkeypatch, fault, reason):
    plain, flags = run.beside("plain"), f"{COMPILE} --max-updates 3"
    with without_graphs():
        plain.train(flags)
    monkeypatch.setattr(*fault)
    run.train(flags)
    assert "runs without CUDA graphs" in run.log and reason in run.log and "as CUDA graphs" not in run.log
    assert_same_run(run, plain)


@pytest.mark.parametrize(("name", "more"), [("marian", "--transformer-dropout-prepost 0"), ("qwen2", "--lora-rank 2")])
def test_a_pretrained_model_trains_its_eager_weights_in_graphs(name, more, tmp_path, monkeypatch):
    # transformers asks this before it reads a mask's values.
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: events.captured is not None)
    run, parent = hf_text.FineTuningRun(hf_text.write_corpus(tmp_path), tmp_path / "model"), tmp_path / "parent"
    hf_text.build(hf_text.FAMILIES[name], parent)
    flags = f"--finetune {parent} {hf_text.ENGLISH_TO_GERMAN} {more} --max-updates 3 --optimizer sgd"
    run.train(f"{flags} {COMPILE}")
    (eager := run.beside("eager")).train(f"{flags} --use-cpu")
    assert "as CUDA graphs" in run.log and "The compiled model" not in run.log
    assert_close_run(run, eager)

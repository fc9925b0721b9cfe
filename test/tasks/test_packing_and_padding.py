"""Neither packing nor fixed shapes may change a loss or a gradient. The oracle is a plain batch of the same pairs."""

import dataclasses

import numpy as np
import pytest
import torch

from sockeye_like.data.corpus import ParallelCorpus, Sequences
from sockeye_like.data.packing import packed_rows, row_widths
from sockeye_like.families.text.collators import NativeCollator, Padding, packed_layout
from sockeye_like.families.transformer.model import EncoderDecoder
from sockeye_like.losses.options import LossOptions
from sockeye_like.tasks.text.shapes import TextShapes
from sockeye_like.tasks.text.task import TranslationTask
from test.helpers.runs import NO_DROPOUT, LanguageModelRun, Run, assert_close_run, assert_same_run
from test.helpers.text_runs import ALL_WAYS, flags_for, write_factored
from test.helpers.tiny_models import PAD, SHAPES, SPECIAL, VOCABULARY, tiny_model

PAIRS = np.arange(21)
RATES = dict.fromkeys(
    ("embed_dropout", *(f"transformer_dropout_{kind}" for kind in ("act", "attention", "prepost"))), 0
)


def corpus_of(seed, has_source=True):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, 12, (2, len(PAIRS))) * [[has_source], [1]]
    return ParallelCorpus(
        *(Sequences.from_lengths(random.integers(4, VOCABULARY, (side.sum(), 1)), side) for side in lengths)
    )


def results(task, loss, batch):
    found = loss(task.model(*task.inputs(batch, True)), batch)
    return found.total, found.nll, torch.autograd.grad(found.total, list(task.model.parameters()))


@pytest.mark.parametrize("name", [*SHAPES, "language model", "tags and R-Drop"])
def test_the_loss_and_the_gradients_are_those_of_a_plain_batch(name):
    model, has_source = tiny_model(**SHAPES.get(name, {}) | RATES).train(), name != "language model"
    if not has_source:
        model = EncoderDecoder(dataclasses.replace(model.shape, max_lengths=(0, 45)))
    corpus, collator = corpus_of(0, has_source), NativeCollator(SPECIAL, SPECIAL, is_tagged="tags" in name)
    task = TranslationTask(model, LossOptions(r_drop=2.0 * ("R-Drop" in name)))
    shapes, batches = TextShapes(Padding(PAD), task.masked_loss), [collator.batch(corpus, PAIRS)]
    expected = results(task, task.loss, batches[0])
    if model.shape.can_pack:
        layout = packed_layout(corpus, collator, (8 if has_source else 1, 5), PAIRS, None)
        assert len(layout.widths) < len(PAIRS)
        batches.append(layout.load_rows(range(len(layout.widths))))
    for batch in batches:
        masked, count = shapes.masked(padded := shapes.padded(batch))
        assert count == len(batches[0].places) < len(masked.places)
        for loss, given in ((task.loss, batch), (task.loss, padded), (task.masked_loss, masked)):
            torch.testing.assert_close(results(task, loss, given), expected, rtol=1e-3, atol=2e-4)


def test_padding_stays_within_a_models_positions():
    batch = NativeCollator(SPECIAL, SPECIAL).batch(corpus_of(0), PAIRS)
    batch = dataclasses.replace(batch, source=batch.source[:, :11], target=batch.target[:, :9])
    for most, widths in ((None, (12, 12)), (11, (11, 11))):
        padded = TextShapes(Padding(PAD, most), None).padded(batch)
        assert (padded.source.size(1), padded.target.size(1)) == widths


@pytest.mark.parametrize("seed", range(8))
def test_every_pair_is_packed_once_and_few_rows_are_needed(seed):
    random = np.random.default_rng(seed)
    target = np.clip(random.lognormal(2 + seed % 3 / 2, 0.6, 1500), 2, 96).astype(int)
    source = np.clip(target * random.normal(0.6 + seed / 10, 0.1, len(target)), 2, 96).astype(int)
    widths = row_widths((source.max(), target.max()), (source.mean(), target.mean()))
    rows = packed_rows(source, target, widths)
    assert sorted(pair for row in rows for pair in row) == list(range(len(target)))
    assert all(source[row].sum() <= widths[0] and target[row].sum() <= widths[1] for row in rows)
    assert source.sum() + target.sum() > 0.85 * len(rows) * sum(widths)


def test_a_packed_run_with_factors_trains_the_weights_of_its_batches_unpacked(tmp_path):
    run = Run(write_factored(tmp_path, 52), tmp_path / "packed")
    flags = f"{flags_for(tmp_path)} {ALL_WAYS} {NO_DROPOUT} --optimizer sgd --batch-size 20 --max-updates 4"
    run.train(f"{flags} --batch-order packed")
    (unpacked := run.beside("random")).train(f"{flags} --batch-order random --execution eager")
    assert "traced" in run.log and "not packed" not in run.log
    assert_close_run(run, unpacked)


@pytest.mark.eager
def test_a_packed_run_with_a_sampled_softmax_resumes_to_the_same_bits(corpus, tmp_path):
    run = LanguageModelRun(corpus / "train.trg", tmp_path / "model")
    resumed, flags = run.beside("resumed"), "--batch-order packed --sampled-softmax 2 --checkpoint-interval 3"
    for launch, updates in ((resumed, 3), (resumed, 9), (run, 9)):
        launch.train(f"{flags} --max-updates {updates}")
    assert_same_run(run, resumed)


@pytest.mark.eager
@pytest.mark.parametrize(
    ("flags", "hooks"), [("--decoder ssru_transformer", {}), ("", {"losses": {"z": lambda step: step.hidden.sum()}})]
)
def test_what_cannot_be_packed_is_sorted_and_says_so(run, flags, hooks):
    run.train(f"{flags} --max-updates 2 --batch-order packed", **hooks)
    (plain := run.beside("plain")).train(f"{flags} --max-updates 2", **hooks)
    assert "WARNING Batches are sorted by length" in run.log
    assert_same_run(run, plain)

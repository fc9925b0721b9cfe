"""The length task with its brevity penalty, and prepended text."""

import math
import random

import pytest
import torch

from sockeye_like import UserError, load
from sockeye_like.families.transformer.family import Transformer
from sockeye_like.losses.length import length_loss
from test.helpers import runs
from test.helpers.sockeye_models import PREPENDING_MODEL as MODEL
from test.helpers.sockeye_models import PREPENDING_RESULTS as SOCKEYE

LEARNED = {"brevity_penalty_type": "learned", "brevity_penalty_weight": 2}
HIDING = "--end-of-prepending-tag <EOP> --transformer-block-prepended-cross-attention"


def test_sockeyes_model_gives_what_it_gave_there():
    model, sources = load(MODEL), SOCKEYE["sources"]
    scores = model.score(sources, SOCKEYE["targets"], **LEARNED)
    assert scores == pytest.approx(SOCKEYE["scores with the penalty"], abs=1e-4)
    found = [[best.text, pytest.approx(best.score, abs=1e-4)] for (best,) in model.nbest(sources, 1)]
    assert found == SOCKEYE["beam"]
    found = [best for (best,) in model.nbest(sources, 1, **LEARNED)]
    assert all(
        best.score < score + 1e-4 for best, (_, score) in zip(found, SOCKEYE["beam with the penalty"], strict=True)
    )
    scores = model.score(sources, [best.text for best in found], **LEARNED)
    assert scores == pytest.approx([best.score for best in found], abs=1e-4)
    with pytest.raises(UserError, match="--transformer-block-prepended-cross-attention.*CTranslate2"):
        load(MODEL, engine="ctranslate2")


def test_the_losses_are_least_at_the_true_length():
    ratios, sources, targets = torch.tensor([0.5, 3.0]), torch.tensor([4, 2]), torch.tensor([6.0, 3.0])
    assert [loss.item() for loss in length_loss("ratio", ratios, sources, targets)] == [6.375, 12.75]
    poisson = torch.distributions.Poisson
    deviance = (poisson(targets).log_prob(targets) - poisson(ratios * sources).log_prob(targets)).sum()
    torch.testing.assert_close(length_loss("length", ratios, sources, targets)[0], deviance)


@pytest.mark.parametrize("kind", ["ratio", "length --length-task-layers 2 --r-drop 1 --neural-vocab-selection eos"])
def test_it_learns_that_some_lines_grow(tmp_path, kind):
    for part in ("train", "val"):
        (tmp_path / f"{part}.src").write_text("a a a\nb b b\n" * 8)
        (tmp_path / f"{part}.trg").write_text("A\nB B B B B B B\n" * 8)
    run = runs.Run(tmp_path, tmp_path / "model")
    flags = f"--length-task {kind} --optimized-metric length-ratio-mse --checkpoint-interval 40 --max-updates 80"
    run.train(f"{flags} {runs.NO_DROPOUT} --decode-and-evaluate 1")
    stored = Transformer.read(run.folder)
    source = torch.tensor([[*stored.tokenizers.source.vocabulary.encode(letter * 3), 3] for letter in "ab"])[..., None]
    with torch.no_grad():
        ratios = stored.model.length_predictor(*stored.model.encode(source)).tolist()
    assert ratios == pytest.approx([2 / 4, 8 / 4], abs=0.15)
    squared_error = (2 * (ratios[0] - 0.5) ** 2 + 8 * (ratios[1] - 2) ** 2) / 10
    assert min(run.column("length-ratio-mse-val")) == pytest.approx(squared_error, rel=1e-3)
    plain, penalized = (load(run.folder).score(["b b b"], ["B"], **settings)[0] for settings in ({}, LEARNED))
    assert penalized - plain == pytest.approx(2 * (4 * ratios[1] / 2 - 1), abs=1e-4)


def test_fine_tuning_adds_keeps_or_drops_the_predictor(trained, run):
    with pytest.raises(UserError, match="--length-task"):
        load(trained.folder).translate(["a"], **LEARNED)
    shape = "--max-updates 1 --transformer-model-size 32 --transformer-attention-heads 4"
    run.train(f"--finetune {trained.folder} --length-task ratio {shape}")
    later = run.beside("later")
    later.train(f"--finetune {run.folder} {shape}")
    assert math.isfinite(load(later.folder).nbest(["a b"], 1, **LEARNED)[0][0].score)
    theirs = run.beside("theirs")
    theirs.train(f"--finetune {MODEL} --max-updates 1 --length-task none")
    shape = Transformer.read(theirs.folder).config.shape
    assert not shape.length_task and shape.prepending.is_hidden and shape.prepending.tag == "<EOP>"


@pytest.fixture
def prefixed(tmp_path):
    chance, folder = random.Random(0), runs.write_corpus(tmp_path)
    for path in folder.glob("*.src"):
        lines = path.read_text().splitlines(True)
        path.write_text("".join(f"{chance.choice('abc')} <EOP> {line}" for line in lines))
    return runs.Run(folder, folder / "model")


def test_the_decoder_sees_prepended_text_only_through_the_encoder(prefixed, command):
    flags = (
        f"-s {prefixed.corpus}/train.src -t {prefixed.corpus}/train.trg --shared-vocab --end-of-prepending-tag <EOP>"
    )
    assert command(f"prepare_data {flags} -o {prefixed.corpus}/data").status == 0
    prefixed.train(
        f"--prepared-data {prefixed.corpus}/data --transformer-block-prepended-cross-attention --max-updates 2"
    )
    weights, lines = prefixed.weights(), ["a <EOP> d e", "b <EOP> d e", "a <EOP> c e", "a b d e", "b b d e"]
    assert len(set(load(prefixed.folder).score(lines, ["E D"] * 5))) == 5
    weights["encoder.layers.0.self_attention.output.weight"].zero_()
    torch.save(weights, prefixed.folder / "params.best")
    for scores in (
        load(prefixed.folder).score(lines, ["E D"] * 5),
        [best.score for (best,) in load(prefixed.folder).nbest(lines, 1)],
    ):
        assert scores[0] == pytest.approx(scores[1], abs=1e-6) and len({round(score, 5) for score in scores}) == 4


def test_prepended_text_does_not_lengthen_the_output(prefixed):
    prefixed.train("--end-of-prepending-tag <EOP> --max-updates 1")
    weights = prefixed.weights()
    weights["output.bias"][3] = -100
    torch.save(weights, prefixed.folder / "params.best")
    outputs = load(prefixed.folder).translate(["a b c", "a a a a a a a a <EOP> a b c"], greedy=True)
    assert len(outputs[0].split()) == len(outputs[1].split()) > 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--transformer-block-prepended-cross-attention", "--end-of-prepending-tag"),
        ("--end-of-prepending-tag <eop>", "--end-of-prepending-tag <eop>"),
        (f"{HIDING} --subword bpe --subword-vocab-size 30", "<EOP>.*--subword"),
        ("--optimized-metric length-ratio-mse", "--length-task"),
    ],
)
def test_what_cannot_work_is_refused(prefixed, flags, message):
    with pytest.raises(UserError, match=message):
        prefixed.train(flags)

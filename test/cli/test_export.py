import shutil
import sys
from unittest import mock

import ctranslate2
import pytest
import torch

from sockeye_like import UserError, load
from test.helpers.runs import contents

LINES = ["a b c", "h g", "", "d d e f a", "b x"]
SHAPES = [
    "--transformer-positional-embedding-type rotary --num-layers 2",
    "--transformer-norm rms --transformer-preprocess n: --transformer-postprocess dr:drn",
    "--transformer-attention-heads 4 --transformer-key-value-heads 2",
    "--transformer-attention-heads 4 --transformer-key-value-heads 1",
    "--transformer-attention-heads 4 --transformer-key-value-heads 1:2 --transformer-positional-embedding-type rotary",
    "--transformer-attention-heads 4 --transformer-key-value-heads 4:1 --transformer-positional-embedding-type rotary",
    "--transformer-attention-heads 4 --transformer-key-value-heads 2:4 --transformer-norm rms",
    "",
    "--transformer-preprocess : --transformer-postprocess drn --transformer-activation-type gelu --num-layers 2",
    "--transformer-feed-forward-use-glu --transformer-activation-type swish1 --weight-tying-type none",
    "--transformer-positional-embedding-type learned --max-seq-len 5 --weight-tying-type src_trg",
    "--transformer-positional-embedding-type none --num-layers 2:1 --transformer-attention-heads 1:4",
    "--transformer-preprocess n: --transformer-postprocess dr:drn "
    "--transformer-model-size 8:16 --weight-tying-type none",
]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_the_real_ctranslate2_gives_our_translations(command, trained, tmp_path, dtype):
    before = contents(trained.folder)
    assert command(f"export -m {trained.folder} -o {tmp_path}/out --dtype {dtype}").status == 0
    translator = ctranslate2.Translator(str(tmp_path / "out"))
    sources = (trained.corpus / "val.src").read_text().splitlines()
    results = translator.translate_batch([line.split() for line in sources], beam_size=5)
    pairs = zip(results, load(trained.folder).translate(sources), strict=True)
    assert sum(result.hypotheses[0] != ours.split() for result, ours in pairs) <= (2 if dtype == "int8" else 0)
    assert translator.compute_type.startswith(dtype) and contents(trained.folder) == before
    assert f"--output {tmp_path}/out" in command(f"export -m {trained.folder} -o {tmp_path}/out").error


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_scores_alike(run, shape):
    run.train(f"--max-updates 10 {shape}")
    ours, theirs = load(run.folder), load(run.folder, engine="ctranslate2")
    targets = ["A B", "H", "", "D E F A B C D E F", "B"]
    assert theirs.score(LINES, targets) == pytest.approx(ours.score(LINES, targets), abs=1e-3)
    assert theirs.translate(LINES, greedy=True) == ours.translate(LINES, greedy=True)


@pytest.mark.parametrize("heads", ["2", "1", "1:4", "4:1"])
def test_its_beam_search_gives_our_scores_with_rotary_positions_and_grouped_heads(run, heads):
    flags = f"--transformer-attention-heads 4 --transformer-key-value-heads {heads} --transformer-norm rms"
    run.train(f"--max-updates 10 --transformer-positional-embedding-type rotary {flags}")
    weights = run.weights()
    weights["output.bias"][[0, 1, 2, 20, 21, 22, 23]] = -50
    torch.save(weights, run.folder / "params.best")
    ours, lines = load(run.folder), [line for line in LINES if line]
    for line, found in zip(lines, load(run.folder, engine="ctranslate2").nbest(lines, 3), strict=True):
        expected = ours.score([line] * 3, [hypothesis.text for hypothesis in found])
        assert [hypothesis.score for hypothesis in found] == pytest.approx(expected, abs=1e-3)


def test_the_engine_needs_no_separate_step(command, trained, text_file, tmp_path):
    line = f"translate -m {trained.folder} -i {text_file(chr(10).join(LINES[:3]))} --batch-size 3"
    assert command(f"{line} --engine ctranslate2 --dtype int8").lines == command(line).lines
    # CTranslate2 masks before the softmax, so scores are equal only where the masked tokens have no probability.
    folder, weights = shutil.copytree(trained.folder, tmp_path / "copy"), trained.weights()
    weights["output.bias"][[0, 1, 2, 20, 21, 22, 23]] = -50
    torch.save(weights, folder / "params.best")
    ours, theirs = load(folder), load(folder, engine="ctranslate2")
    for settings in ({}, {"length_penalty_alpha": 0}, {"greedy": True}, {"target_prefixes": ["", "G"]}):
        for (expected,), (other,) in zip(
            *(model.nbest(LINES[:2], 1, **settings) for model in (ours, theirs)), strict=True
        ):
            assert (other.text, other.score) == (expected.text, pytest.approx(expected.score, abs=1e-3))
    assert len(theirs.nbest(["a b c"], 3)[0]) == 3
    assert theirs.translate(["a b c d"], max_output_length=2, greedy=True) == ["B C"]
    with pytest.raises(UserError, match="--length-penalty-beta.*--engine"):
        theirs.translate(LINES, length_penalty_beta=5)


def test_a_shape_that_it_cannot_express_is_refused_by_name(command, run, tmp_path):
    run.train("--max-updates 1 --transformer-postprocess drn")
    result = command(f"export -m {run.folder} -o {tmp_path}/out")
    assert "--transformer-preprocess" in result.error and "--transformer-postprocess" in result.error
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_without_the_extra(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with pytest.raises(UserError, match=r"pip install 'sockeye-like\[export\]'"):
        load(trained.folder, engine="ctranslate2")


@pytest.mark.parametrize("failing", ["translate_batch", "score_batch"])
def test_a_missing_cublas_is_told_with_its_remedy(trained, monkeypatch, failing):
    translator = mock.Mock()
    monkeypatch.setattr("ctranslate2.Translator", lambda *_, **__: translator)
    model = load(trained.folder, engine="ctranslate2")
    for message, expected, told in (
        ("Library libcublas.so.12 is not found or cannot be loaded", UserError, "pip install nvidia-cublas-cu12 "),
        ("CUDA driver version is insufficient", RuntimeError, "driver version"),
    ):
        getattr(translator, failing).side_effect = RuntimeError(message)
        with pytest.raises(expected, match=told):
            model.translate(["a b"]) if failing == "translate_batch" else model.score(["a b"], ["B A"])

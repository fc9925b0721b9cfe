import json

import kaldi_native_io
import numpy as np
import pytest
import soundfile

from sockeye_like import UserError, load
from sockeye_like.demos.speech import sing
from test.helpers.speech import assert_keeps, refusal

pytestmark = pytest.mark.xdist_group("transcribe")


def unigrams(**scores):
    lines = "".join(f"{score} {word}\n" for word, score in scores.items())
    return f"\\data\\\nngram 1={len(scores)}\n\\1-grams:\n{lines}\\end\\\n"


@pytest.fixture
def tune(tmp_path):
    soundfile.write(tmp_path / "a.wav", sing([1, 2, 3, 4], np.random.default_rng(0), 8000), 8000)
    return tmp_path / "a.wav"


@pytest.mark.parametrize("objective", ["ctc", "ctc-crf", "attention"])
def test_with_a_lexicon_the_units_are_phones_and_the_model_picks_among_homophones(
    learned, text_file, tune, command, objective
):
    lexicon = text_file(
        "\ufeff;;; note\r\ndozen\t0.99\t1.0\tone two\r\n12 one two # a note\r\n\r\nrest(2) three four\r\nodd one x\r\n",
        "lexicon",
    )
    for likely, rare in (("dozen", "12"), ("12", "dozen")):
        arpa = text_file(unigrams(**{likely: -1, rare: -3, "rest": -1}))
        result = command(
            f"transcribe -m {learned(objective).folder} {tune} --lm {arpa} --lexicon {lexicon} --output-type json"
        )
        found = json.loads(result.out)
        assert found["text"] == f"{likely} rest" and "lacks (line 6)" in result.err
        assert found["words"][0]["start"] + 0.3 < found["words"][0]["end"] <= found["words"][1]["start"]


def test_the_weight_and_the_bonus_steer_and_a_changed_file_is_read_again(learned, text_file, tune):
    model, arpa = load(learned("ctc").folder), text_file(unigrams(one=-1, two=-60, three=-1, four=-1))
    assert "two" not in model.transcribe([tune], lm=arpa)[0]
    assert model.transcribe([tune], lm=arpa, lm_weight=0.001) == ["one two three four"]
    assert model.transcribe([tune], word_bonus=-200) == [""]
    text_file(unigrams(ONE=-1))
    for search, message in (
        ({"lm": arpa, "lm_weight": 0.001}, f"units.*{arpa}"),
        ({"lexicon": text_file("ONE", "upper")}, "upper: .*units"),
        ({"lexicon": text_file("one", "lower"), "lm": arpa}, f"{arpa}.*lower"),
        ({"lm": "missing"}, "missing"),
        ({"lm_weight": 2}, "(?=.*--lm-weight).*--lm "),
        ({"label_lm_weight": 1}, "--label-lm-weight.*ctc-crf"),
    ):
        with pytest.raises(UserError, match=message):
            model.transcribe([tune], **search)


@pytest.mark.parametrize("objective", ["ctc", "ctc-crf"])
def test_kaldi_reads_the_posteriors_and_their_best_path_is_the_text(learned, tmp_path, command, objective):
    run = learned(objective)
    line = f"transcribe -m {run.folder} -b 1 --label-lm-weight 0 --posteriors {tmp_path}/a.ark"
    texts, units = (
        command(f"{line} -i {run.corpus}/val.tsv").lines,
        list(json.loads((run.folder / "vocab.trg.0.json").read_text())),
    )
    with kaldi_native_io.SequentialFloatMatrixReader(f"ark:{tmp_path}/a.ark") as reader:
        for number, ((key, matrix), text) in enumerate(zip(reader, texts, strict=True)):
            path = matrix.argmax(1)
            labels = path[(np.diff(path, prepend=0) != 0) & (path != 0)]
            assert key == f"val/{number}.wav" and [units[label] for label in labels] == text.split()
            np.testing.assert_allclose(np.exp(matrix).sum(1), 1, rtol=1e-4)
    assert len(texts) == 8 and "--posteriors: 'a b.wav'" in refusal(command(f"{line} 'a b.wav'"))
    assert_keeps(tmp_path / "a.ark", command, line)

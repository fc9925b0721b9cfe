import math
import re

import pytest

from sockeye_like import UserError, load
from test.helpers.runs import LEARNING, LanguageModelRun, assert_same_run

LINES = ["A B C D", "E F G H", "E F"]


@pytest.fixture
def run(text_file, tmp_path):
    return LanguageModelRun(text_file("\n".join(LINES * 20) + "\n\n", "text"), tmp_path / "lm")


@pytest.mark.parametrize("decoder", ["transformer", "rnn"])
def test_it_learns_scores_continues_and_samples(run, command, text_file, decoder):
    state = run.train(f"{LEARNING} --max-updates 120 --label-smoothing 0 --decoder {decoder}")
    # One choice among three lines, over their 13 tokens and ends
    assert state.best_metric == pytest.approx(math.exp(3 * math.log(3) / 13), rel=0.02)
    result = command(
        f"score -m {run.folder} -t {text_file(chr(10).join(LINES))} --score-type logprob --length-penalty-alpha 0"
    )
    assert list(map(float, result.lines)) == pytest.approx([-math.log(3)] * 3, abs=0.2)
    assert float(re.findall(r"Perplexity: ([\d.]+) over 13", result.err)[0]) == pytest.approx(
        state.best_metric, abs=2e-3
    )
    assert command(f"translate -m {run.folder} -i {text_file('A B' + chr(10) + 'E F G')}").lines == LINES[:2]
    model = load(run.folder)
    assert set(model.translate([""] * 30, sample=0, top_p=0.9, beam_size=1, seed=0)) == set(LINES)
    assert model.translate(["A"], max_output_length=1, greedy=True) == ["A B"]
    assert model.score(LINES[:1]) == [pytest.approx(model.nbest(["A"], 1)[0][0].score, abs=1e-5)]


def test_prepared_and_resumed_it_is_the_same_run(run, command, tmp_path):
    (unbroken := run.beside("unbroken")).train("--max-updates 10 --decoder rnn --rnn-cell-type gru")
    assert command(f"prepare_data --task lm -t {run.corpus} -o {tmp_path}/data").status == 0
    for updates in (3, 10):
        run.train(f"--prepared-data {tmp_path}/data --max-updates {updates} --decoder rnn --rnn-cell-type gru")
    assert_same_run(run, unbroken)
    assert "60 lines kept, 1 dropped" in run.log


def test_fusion_adds_its_weighted_log_probability(run, trained, command, text_file):
    run.train(f"--target-vocab {trained.folder}/vocab.trg.0.json --max-updates 40")
    plain, language = load(trained.folder), load(run.folder)
    for found in load(trained.folder, lm=run.folder, lm_weight=0.3).nbest(["a b c"], 3)[0]:
        assert found.score == pytest.approx(
            plain.score(["a b c"], [found.text])[0] + 0.3 * language.score([found.text])[0], abs=1e-4
        )
    assert (
        command(f"translate -m {trained.folder} -i {text_file('a b c')} --lm {run.folder} --lm-weight 99").lines[0]
        in LINES
    )
    run.train("--max-updates 1 --overwrite-output")
    for lm, message in ((run.folder, "--lm.*--target-vocab"), (trained.folder, "--lm.*--task lm")):
        with pytest.raises(UserError, match=message):
            load(trained.folder, lm=lm)
    for line, named in {
        f"export -m {run.folder} -o {run.folder}.ct2": "--task lm",
        f"score -m {run.folder} -s {run.corpus} -t {run.corpus}": "--target",
        f"score -m {trained.folder} -t {run.corpus}": "--source",
    }.items():
        result = command(line)
        assert result.status == 2 and named in result.err
    with pytest.raises(UserError, match="--source.*--task translation"):
        run.train(f"-s {run.corpus}")


def test_a_line_that_has_a_phrase_to_avoid_fails_alone(run, command, text_file):
    run.train("--max-updates 1")
    path = text_file('{"text": "A B", "avoid": ["B"]}\n{"text": "E", "avoid": ["B", "@@"]}\n')
    result = command(f"translate -m {run.folder} -i {path} --json-input --max-output-length 3")
    first, second = result.out.splitlines()
    assert not first and second.startswith("E") and re.search("line 1.*'A B'.*'B'", result.err)

import json
import shutil

import pytest

from sockeye_like import UserError, load
from sockeye_like.train import main
from test.helpers import FIXTURES
from test.helpers.processes import succeed
from test.helpers.runs import LEARNING, Run, assert_close_run, assert_same_run
from test.helpers.text_runs import ALL_WAYS, factor_flags, flags_for, words_without_shape, write_factored


@pytest.fixture
def run(tmp_path):
    return Run(write_factored(tmp_path / "corpus", 52), tmp_path / "model")


def test_they_are_learned_and_every_way_in_and_out_agrees(tmp_path, command, text_file):
    run = Run(write_factored(tmp_path, 1000), tmp_path / "model")
    run.train(f"{LEARNING} {flags_for(tmp_path)} --max-updates 300 --decode-and-evaluate -1")
    assert run.column("bleu-val")[-1] > 90
    line, marked, expected = f"translate -m {run.folder} -i", "a|up|c b|low|b c|up|a", "A|up|v b|low|c C|up|c"
    by_files = f"{text_file('a b c')} -if {text_file('up low up', '1')} {text_file('c b a', '2')}"
    assert command(f"{line} {by_files} --output-type translation_with_factors").lines == [expected]
    given = {"text": "a b c", "factors": ["up low up", "c b a"]}
    forced = given | {"target_prefix": "A", "target_prefix_factors": ["", "c"]}
    lines = text_file("\n".join(map(json.dumps, [given, forced, {"text": "a|up"}])), "json")
    result = command(f"{line} {lines} --json-input --nbest-size 2")
    free, steered, faulty = map(json.loads, result.out.splitlines())
    assert (free["translation"], free["factor1"], free["factor2"]) == ("A b C", "up low up", "v c c")
    assert steered["factor2"][0] == "c" and "word|factor|factor" in faulty["error"] and result.status == 2
    targets = f"-t {text_file('A b C', 't')} -tf {tmp_path}/1 {text_file('v c c', '3')}"
    (scores,) = command(f"score -m {run.folder} -s {by_files.replace('-if', '-sf')} {targets}").lines
    assert list(map(float, scores.split())) == pytest.approx(free["scores"][0], abs=1e-4)
    for model in (load(run.folder), load([run.folder] * 2)):
        assert model.nbest([marked, ""], 1)[0][0].factors == (("up", "low", "up"), ("v", "c", "c"))
        assert model.score([marked], [expected]) == [pytest.approx(free["score"], abs=1e-4)]


@pytest.mark.long
def test_text_prepared_data_a_resume_two_workers_and_fine_tuning(run, command):
    flags, (prepared, two, tuned) = f"{ALL_WAYS} --optimizer sgd", map(run.beside, ("prepared", "two", "tuned"))
    run.train(f"{flags} {flags_for(run.corpus)} --max-updates 6 --update-interval 2")
    data = (
        f"{' '.join(run.words()[:4])} {factor_flags(run.corpus, 'train')} --source-factors-use-source-vocab false true"
    )
    assert command(f"prepare_data {data} -o {run.corpus}/data").status == 0
    for updates in (2, 6):
        prepared.train(
            f"{flags} --prepared-data {run.corpus}/data {factor_flags(run.corpus, 'val', '-v')} "
            f"--max-updates {updates} --update-interval 2"
        )
    assert_same_run(prepared, run)
    succeed(2, main, two.words(f"{flags} {flags_for(run.corpus)} --max-updates 6"))
    assert_close_run(two, run)
    assert (
        command(
            " ".join(
                [
                    "train",
                    *words_without_shape(tuned, f"--finetune {run.folder} {flags_for(run.corpus)} --max-updates 1"),
                ]
            )
        ).status
        == 0
    )
    assert tuned.column("perplexity-val")[0] == pytest.approx(min(run.column("perplexity-val")))


def test_faults_are_named(run):
    with pytest.raises(UserError, match=" 2 .*--validation-source-factors.* 0"):
        run.train(factor_flags(run.corpus, "train"))
    for flags, message in (
        ("-tfc concat --target-factors-num-embed 4", "--weight-tying-type"),
        ("-sfc sum sum sum", "--source-factors-combine.* 3 "),
        ("--subword bpe", "(?i)factors.*--subword"),
    ):
        with pytest.raises(UserError, match=message):
            run.train(f"{flags_for(run.corpus)} {flags}")
    lines = (run.corpus / "train.tf2").read_text().splitlines()
    (run.corpus / "train.tf2").write_text("\n".join([*lines[:6], "v", *lines[7:]]))
    with pytest.raises(UserError, match=r"train.tf2, line 7\b.*train.trg"):
        run.train(flags_for(run.corpus))


def test_a_sockeye_model_with_factors_ssru_and_lhuc_gives_what_sockeye_gave(command, text_file, tmp_path):
    model = shutil.copytree(FIXTURES / "sockeye_factored_model", tmp_path / "copy")
    rows = [line.split("\t") for line in (FIXTURES / "sockeye_factored_results.tsv").read_text().splitlines()]
    *texts, scores, beam = zip(*rows, strict=True)
    paths = [text_file("\n".join(lines), str(number)) for number, lines in enumerate(texts)]
    ours = command("score -m {} -s {} -sf {} {} -t {} -tf {} {}".format(model, *paths)).lines
    assert list(map(float, " ".join(ours).split())) == pytest.approx(
        list(map(float, " ".join(scores).split())), abs=1e-4
    )
    line = "translate -m {} -i {} -if {} {} --output-type translation_with_factors".format(model, *paths[:3])
    assert command(line).lines == list(beam)

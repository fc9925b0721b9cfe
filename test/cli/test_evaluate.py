import json
import re
import sys
import types
import unicodedata

import pytest
import sacrebleu

from sockeye_like import load
from sockeye_like.core.metric_names import CORPUS_METRICS, MetricSpec
from sockeye_like.metrics import html_report
from sockeye_like.metrics.comparison import Comparison
from sockeye_like.metrics.options import EvaluateSettings, RerankSettings
from sockeye_like.metrics.reranking import reranked
from sockeye_like.metrics.scores import CorpusMetric, percentage
from test.helpers.runs import Run

REFERENCES = [f"the cat number {number} sat on the mat." for number in range(12)]
WORSE = [line.replace("sat", "stood") for line in REFERENCES]


@pytest.fixture
def files(text_file):
    names = {"references": REFERENCES, "worse": WORSE, "short": WORSE[:5], "padded": [*WORSE, ""]}
    return {name: text_file("".join(f"{line}\r\n" for line in lines), name) for name, lines in names.items()}


def test_one_system(command, files):
    result = command("evaluate -r {references} -i {padded} --metrics bleu wer --tokenize 13a".format(**files))
    assert result.lines == [f"{sacrebleu.corpus_bleu(WORSE, [REFERENCES]).score:.3f}\t(-)\t12.500\t(-)"]
    assert "bleu signature: nrefs:1|case:mixed|eff:yes|tok:13a|smooth:floor[0.01]" in result.err


def test_several_references_and_single_sentences(command, files):
    result = command("evaluate -r {references} {worse} -i {worse} -s --metrics bleu cer rougel".format(**files))
    assert result.lines == ["100.000\t(-)\t0.000\t(-)\t100.000\t(-)"] * 12


def test_several_systems_are_tested_against_the_first(command, files):
    result = command("evaluate -r {references} -i {worse} {references} {padded} --metrics wer".format(**files))
    summary, _, header, baseline, better, same = (line.split("\t") for line in result.lines)
    assert summary == ["8.333", "7.217"] and header == ["system", "wer", "p"]
    assert baseline[1:] == ["12.500", "-"] and same[1:] == ["12.500", "1.0000"] and float(better[2]) < 0.002


def test_unequal_files(command, files):
    line = "evaluate -r {references} -i {short} --metrics wer".format(**files)
    refused, tolerated = command(line), command(f"{line} -n")
    assert re.search(r"references\D+12\b.*short\D+5\b", refused.error)
    assert tolerated.lines == ["12.500\t(-)"] and re.search(r"Warning: \D+5\b", tolerated.err)


def test_checkpoint_bleu_is_sacrebleus_on_whole_words_of_translates_output(tmp_path, text_file):
    """The references hold a word that the vocabulary lacks."""
    for name, last in (("train", "cups"), ("val", "glasses")):
        text_file("vier fünf\nsechs\n" * 8, f"{name}.src")
        text_file(f"we see fo@@ ur or five {last}\nwe see just si@@ x\n" * 8, f"{name}.trg")
    run = Run(tmp_path, tmp_path / "model")
    run.train("--max-updates 100 --checkpoint-interval 100 --decode-and-evaluate -1")
    outputs = load(run.folder).translate((tmp_path / "val.src").read_text().splitlines())
    assert outputs == (run.folder / "decode.output.0.00001").read_text().splitlines() and "@@" in outputs[0]
    references = (tmp_path / "val.trg").read_text().splitlines()
    whole = [[line.replace("@@ ", "") for line in lines] for lines in (outputs, references)]
    expected = sacrebleu.corpus_bleu(whole[0], [whole[1]], tokenize="none").score
    assert 50 < expected < 100 and run.column("bleu-val") == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("reference", "flags", "tokenizer"),
    [
        ("the cat sat on the mat, again.", "", "13a"),
        ("the cat sat on the mat , again .", "", "none"),
        ("今天小狗很喜欢小狗。", "", "zh"),
        ("今天 小狗 很 喜欢 小狗 。", "", "none"),
        ("今日は犬がとても好きです。", "", "char"),
        ("วันนี้ลูกสุนัขชอบลูกสุนัขมาก", "", "char"),
        ("東京都庁舎前広場", "--target-lang jpn_Jpan", "char"),
        ("今天小狗很喜欢小狗。", "--tokenize intl", "intl"),
    ],
)
def test_the_tokenizer_follows_the_references(reference, flags, tokenizer, command, text_file):
    output = reference[:-3] + reference[-1]
    result = command(f"evaluate -r {text_file(reference, 'r')} -i {text_file(output)} --metrics bleu {flags}")
    expected = sacrebleu.BLEU(tokenize=tokenizer, smooth_method="floor", smooth_value=0.01, effective_order=True)
    assert result.lines == [f"{expected.corpus_score([output], [[reference]]).score:.3f}\t(-)"]
    assert f"tok:{tokenizer}" in result.err


def test_every_metric_counts_characters_where_there_are_no_spaces(command, text_file):
    files = f"-r {text_file('今天小狗很喜欢小狗。', 'r')} -i {text_file('今天小猫很喜欢小狗。')}"
    (line,) = command(f"evaluate {files} --metrics ter wer cer rouge1 rougel").lines
    assert line.split("\t")[::2] == ["10.000"] * 3 + ["90.000"] * 2


def test_unicode_forms_score_alike(command, text_file):
    line = "Die Bären üben für später Öl"
    files = f"-r {text_file(unicodedata.normalize('NFD', line), 'r')} -i {text_file(line)}"
    (scores,) = command(f"evaluate {files} --metrics bleu chrf rouge2 ter wer cer").lines
    assert scores.split("\t")[::2] == ["100.000"] * 3 + ["0.000"] * 3


def test_a_terminal_gets_labels(command, files, monkeypatch):
    monkeypatch.setattr("_pytest.capture.EncodedFile.isatty", lambda _: True, raising=False)
    monkeypatch.setattr("_pytest.capture.CaptureIO.isatty", lambda _: True, raising=False)
    lines = command("evaluate -r {references} -i {worse} --metrics wer cer".format(**files)).lines
    assert [line.split()[-2:] for line in lines] == [["wer", "cer"], ["12.500", "12.435"]]


def test_the_report_marks_differences_and_keeps_text_as_text(command, files, text_file, tmp_path):
    hostile = text_file("".join(f"{line} <script>alert(1)</script>\x1b\n" for line in REFERENCES), "<img src=x>")
    flags = "-r {references} --source {references} -i {worse}".format(**files)
    assert command(f"evaluate {flags} '{hostile}' --metrics wer --report {tmp_path / 'page.html'}").status == 0
    page = (tmp_path / "page.html").read_text()
    assert "<del>sat</del>" in page and "<ins>stood</ins>" in page and "<b>12.50</b> <small>12.50 to 12.50" in page
    assert "&lt;script&gt;" in page and "\\x1b" in page and not re.search("\x1b|<script|<img|href=|https?:", page)
    assert f"--report {files['worse']}" in command(f"evaluate {flags} --report {files['worse']}").error


def test_a_line_too_long_to_align_is_refused_before_any_metric_is_computed(command, text_file, monkeypatch):
    monkeypatch.setattr("sockeye_like.metrics.comparison.MOST_CHARACTERS", 20)
    short, long = text_file(f"a\n{'b' * 20}\n", "short"), text_file(f"a\n{'b' * 21}\n", "long")
    assert command(f"evaluate -r {short} -i {short} --metrics cer").status == 0
    assert command(f"evaluate -r {short} -i {long}").status == 0
    monkeypatch.delattr("sockeye_like.metrics.scores.CorpusMetric.counts")
    result = command(f"evaluate -r {short} -i {long} --metrics bleu cer")
    assert re.search(rf"{re.escape(str(long))}, line 2\D+21\b.*\bcer\D+20\b", result.error)


def test_checkpoints_of_a_chinese_target_are_ranked(tmp_path, text_file):
    for name in ("train", "val"):
        text_file("I like dogs.\nIt rains today.\n", f"{name}.src")
        text_file("我很喜欢小狗。\n今天下雨了。\n", f"{name}.trg")
    run = Run(tmp_path, tmp_path / "model")
    run.train("--subword unigram --max-updates 100 --checkpoint-interval 100 --decode-and-evaluate -1")
    assert run.column("bleu-val") + run.column("rouge2-val") == pytest.approx([100, 100]) and "tok:zh" in run.log


@pytest.mark.parametrize("name", ["test.tsv", "corpus"])
def test_a_manifest_as_reference_with_the_kinds_of_error(command, text_file, tmp_path, name):
    text_file("audio\ttext\n1.wav\tHello, world.\n2.wav\tIt’s <b> 3.5 km—or so\n", "test.tsv")
    (tmp_path / "corpus").mkdir()
    for stem, text in (("1", "Hello, world."), ("2", "It’s <b> 3.5 km—or so")):
        text_file(text, f"corpus/{stem}.txt").with_suffix(".wav").touch()
    outputs = text_file("HELLO BIG WORLD\nit's be 3.5 km or\n")
    line = f"evaluate -r {tmp_path / name} -i {outputs}"
    result = command(f"{line} --normalize --report {tmp_path}/a.html")
    assert result.lines[0].startswith("37.500\t") and "wer\t(deviation)\tcer" in result.err
    assert "1 substitutions, 1 deletions, 1 insertions in 8 words" in result.err
    assert "<bdi>&lt;b&gt;</bdi> → <bdi>be</bdi>" in (tmp_path / "a.html").read_text()
    assert float(command(line).lines[0].split()[0]) > 90


def test_plain_references_may_be_named_like_a_table(command, text_file):
    path = text_file("text\nand more\n", "references.tsv")
    assert command(f"evaluate -r {path} -i {path} --metrics wer").lines == ["0.000\t(-)"]


def test_normalizing_puts_no_space_into_a_script_that_has_none(command, text_file):
    files = f"-r {text_file('你好，世界。', 'reference')} -i {text_file('你好世界')}"
    assert command(f"evaluate {files} --normalize --metrics cer").lines == ["0.000\t(-)"]


def test_a_metric_of_the_source(command, text_file):
    files = f"-r {text_file('x', 'reference')} -i {text_file('ab@@ c d e')} --metrics isometric-lc"
    assert command(f"evaluate {files} --source {text_file('ab cd', 'source')}").lines == ["25.000\t(-)"]
    assert "needs --source" in command(f"evaluate {files}").err


def test_faults_are_counted_and_listed_and_each_system_has_its_score_in_the_log(command, text_file, tmp_path):
    source = text_file("Take 5 mg of {drug}.\nprint the first two lines\n", "source")
    reference = text_file("Nimm 5 mg {drug}.\nprint the first two lines\n", "reference")
    wrong = text_file("Nimm 50 mg.\nprint the first two lines\n", "wrong")
    result = command(f"evaluate -r {reference} -i {reference} {wrong} --source {source} --report {tmp_path}/r.html")
    assert f"{reference}: 0 of 2 lines fail a check." in result.err and f"{reference}: bleu 100.000, chrf" in result.err
    assert f"{wrong}: 1 of 2 lines fail a check: 1 with a changed number (line 1); 1 with a lost placeh" in result.err
    assert (tmp_path / "r.html").read_text().count("Lines with a changed number: 1") == 1


@pytest.mark.parametrize("metric", sorted(CORPUS_METRICS))
def test_rerank_takes_every_metric(command, text_file, metric):
    nbest = {"text": "ein Hund rennt hier", "translations": ["no", "a dog runs past here", "a dog"]}
    files = f"-r {text_file('a dog runs past here', 'reference')} -hy {text_file(json.dumps(nbest))}"
    assert command(f"rerank {files} --metric {metric} --output-best").lines == ["a dog runs past here"]


def test_rerank_splits_a_script_without_spaces(command, text_file):
    nbest = json.dumps({"translations": ["狗在雪地里跑", "猫"]})
    files = f"-r {text_file('狗在雪地里玩', 'reference')} -hy {text_file(nbest)}"
    assert command(f"rerank {files} --output-best").lines == ["狗在雪地里跑"]


def test_a_metric_is_one_module_and_one_row_of_the_table(monkeypatch, files):
    def count(hypothesis, references):
        return hypothesis in references, 1

    module = types.SimpleNamespace(exact=lambda tokenize: CorpusMetric(count, percentage))
    monkeypatch.setitem(sys.modules, "sockeye_like.metrics.matches", module)
    monkeypatch.setitem(CORPUS_METRICS, "exact", MetricSpec("matches", True, "text"))
    references, worse = str(files["references"]), str(files["worse"])
    comparison = Comparison(
        EvaluateSettings(references=(references,), hypotheses=(worse, references), metrics=("exact",))
    )
    assert [comparison.score(system, "exact") for system in (0, 1)] == [0, 100]
    assert reranked({"translations": ["b", "a", "c"]}, "a", RerankSettings(metric="exact"))["translations"][0] == "a"
    assert "<th>exact<br><small>higher is better" in html_report.page(comparison)


def test_rerank_keeps_the_order_of_ties_and_repeats_the_new_best():
    lists = {
        "translations": ["x", "a b", "b a"],
        "scores": [[0.1, 1], [0.2, 2], [0.3, 3]],
        "translations_factors": [{"factor1": "X"}, {"factor1": "A B"}, {"factor1": "B A"}],
    }
    first = {"translation": "x", "score": 0.1, "factor1": "X", "factor1_score": 1, "faults": ["omission"]}
    assert reranked(first | lists, "a b", RerankSettings(metric="rouge1")) == {
        **{"translation": "a b", "score": 0.2, "factor1": "A B", "factor1_score": 2},
        **{key: [*values[1:], values[0]] for key, values in lists.items()},
    }


@pytest.mark.parametrize("metric", ["isometric-ratio", "isometric-diff"])
def test_of_two_translations_of_one_length_rerank_prefers_the_likelier(metric):
    nbest = {"text": "abc", "translations": ["bad", "fit", "far too long"], "scores": [[0.5], [0.25], [0.3]]}
    assert reranked(nbest, "", RerankSettings(metric=metric))["translations"][0] == "fit"

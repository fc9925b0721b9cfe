import pytest
import sacrebleu

from sockeye_like import load
from test.runs import Run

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
    assert refused.status == 2 and "references has 12" in refused.err and "short has 5" in refused.err
    assert tolerated.lines == ["12.500\t(-)"] and "Only the first 5 lines" in tolerated.err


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

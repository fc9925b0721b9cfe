"""Data that the model cannot represent is counted and reported."""

import logging
import re

import pytest

from sockeye_like import UserError, load
from sockeye_like.train import train
from test.helpers.speech import SpeechRun, write_corpus
from test.helpers.text_runs import words_without_shape


def test_translate_counts_over_all_lines(command, trained, text_file):
    source = text_file("a b\nx a x\n\nb y\n")
    warning = f"Warning: {source}.*lines 2, 4.* 3 .* 7 .*'x', 'y'"
    assert re.search(warning, command(f"translate -m {trained.folder} -i {source}").err)
    assert "unknown" not in command(f"translate -m {trained.folder} -i {trained.corpus}/val.src").err


def test_score_and_python_count_each_side(command, trained, text_file, caplog):
    source, target = text_file("a b\n", "source"), text_file("B Q\n", "target")
    warnings = command(f"score -m {trained.folder} -s {source} -t {target}").err
    assert re.search(f"{target}:.*line 1", warnings) and f"{source}:" not in warnings
    with caplog.at_level(logging.WARNING):
        load(trained.folder).translate(["a", "ä"])
        load(trained.folder).score(["ö"], ["A"])
    first, second = (message for message in caplog.messages if "fail a check" not in message)
    assert "(line 2)" in first and "'ä'" in first and second.startswith("The source") and "'ö'" in second


def test_many_unknowns_in_validation_data_give_a_warning(run, text_file):
    run.train(f"--max-updates 1 -vs {text_file('a b', 's')} -vt {text_file('A Ü Ü B', 't')}")
    (warning,) = re.findall("WARNING (?:Training|Validation) data.*", run.log)
    assert re.search("Validation data, target.* 2 .* 4 .*50%.*'Ü'", warning)


def test_fine_tuning_warns_of_some_and_refuses_many(run, trained, text_file):
    flags = f"--finetune {trained.folder} --max-updates 1 -s {text_file('a b c d', 's')}"
    with pytest.raises(UserError, match="Training data, target: .*'X', 'Y'.*--extend-vocab"):
        train(words_without_shape(run, f"{flags} -t {text_file('X X Y A', 't')}"))
    train(words_without_shape(run, f"{flags} -t {text_file('X B C A', 't')}"))
    assert re.search("WARNING.* 1 .* 4 .*25%.*'X'", run.log)


@pytest.mark.parametrize("units", ["", "--subword unigram --subword-vocab-size 30"])
def test_a_lower_case_recognizer_is_not_tuned_on_upper_case_text(tmp_path, units):
    parent = SpeechRun(write_corpus(tmp_path / "corpus", 8), tmp_path / "parent")
    parent.train(f"--max-updates 1 {units}")
    for manifest in parent.corpus.glob("*.tsv"):
        rows = (line.split("\t") for line in manifest.read_text().splitlines())
        manifest.write_text("".join(f"{audio}\t{text.upper()}\n" for audio, text in rows))
    flags = f"--finetune {parent.folder} --max-updates 1"
    with pytest.raises(UserError, match="Training data.*'[A-Z]+'.*--extend-vocab"):
        parent.beside("refused").train(flags)
    (tuned := parent.beside("tuned")).train(f"{flags} --extend-vocab")
    assert "labels, 0.00% unknown" in tuned.log

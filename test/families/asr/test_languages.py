"""Native models on several languages, and translating speech."""

import pytest

from sockeye_like import UserError, load
from sockeye_like.demos.speech import WORDS
from test.helpers.speech import LEARNING, EagerSpeechRun, with_columns, write_corpus

GERMAN = dict(zip(WORDS, "null eins zwei drei vier fünf sechs sieben acht neun".split(), strict=True))


def test_each_language_is_scored(tmp_path):
    run = EagerSpeechRun(write_corpus(tmp_path, 24), tmp_path / "model")
    manifest = with_columns(tmp_path / "train.tsv", locale=["pt-BR", "pt", "French", ""])
    run.train(f"--manifest {manifest} --validation-size 12 --decode-and-evaluate 2 --max-updates 1")
    assert {key for key in run.rows()[0] if key.startswith("wer")} == {"wer-val", "wer-pt-val", "wer-fr-val"}
    with pytest.raises(UserError, match="does not translate"):
        load(run.folder, target_lang="en")
    with pytest.raises(UserError, match="--objective attention"):
        run.beside("ctc").train("--target-lang de --max-updates 1")


@pytest.mark.long
def test_an_attention_model_learns_to_translate(tmp_path, command):
    run, paths = EagerSpeechRun(write_corpus(tmp_path, 200), tmp_path / "model"), []
    for path in (tmp_path / "train.tsv", tmp_path / "val.tsv"):
        texts = [line.split("\t")[1].split() for line in path.read_text().splitlines()[1:]]
        paths.append(with_columns(path, translation=[" ".join(map(GERMAN.get, words)) for words in texts]))
    data = f"--manifest {paths[0]} --validation-manifest {paths[1]} --source-lang en --target-lang de"
    run.train(f"{data} {LEARNING} --objective attention --ctc-weight 0.3 --optimized-metric chrf")
    assert run.column("chrf-val")[-1] > 70
    assert command(f"export -m {run.folder} -o {tmp_path}/shipped --format native").status == 0
    assert "Target language: de" in (tmp_path / "shipped" / "README.md").read_text()
    assert command(f"transcribe -m {tmp_path}/shipped -i {paths[1]} -o {tmp_path}/out --target-lang de").status == 0
    (line,) = command(f"evaluate -r {paths[1]} -i {tmp_path}/out --target-lang de --metrics chrf").lines
    assert float(line.split()[0]) > 70

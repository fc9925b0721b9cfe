"""A family is one class and one row. With nothing else, its models are tuned, resumed, loaded, exported and served."""

import shlex
import shutil
from dataclasses import dataclass

import jiwer
import pytest
import torch
from openai import OpenAI

from sockeye_like import load
from sockeye_like.demos.speech import WORDS
from sockeye_like.families.table import FAMILIES
from test.helpers import runs, speech, toy_families
from test.helpers.http_server import KEY, serving

WITH_ROWS = (
    f"from sockeye_like.families.table import FAMILIES\nfrom {toy_families.__name__} import ROWS\nFAMILIES.update(ROWS)"
)


@dataclass(frozen=True)
class TextRun(runs.Run):
    usual_flags = "--batch-type sentence --batch-size 16 --initial-learning-rate 0.1 --decode-and-evaluate -1"


@dataclass(frozen=True)
class SpeechRun(runs.Run):
    def words(self, flags=""):
        data = f"--task speech --manifest {self.corpus}/train.tsv --validation-manifest {self.corpus}/val.tsv"
        rate = "--batch-frames 1500 --initial-learning-rate 0.01 --gradient-clipping-type norm --execution eager"
        return shlex.split(f"{data} -o {self.folder} {rate} --decode-and-evaluate -1 {flags}")


@pytest.fixture(autouse=True)
def two_more_rows(monkeypatch):
    for model_type, row in toy_families.ROWS.items():
        monkeypatch.setitem(FAMILIES, model_type, row)
    torch.manual_seed(0)


def tuned_and_exported(run, parent, updates, command):
    """A run that is resumed without its parent ends as an unbroken one does. Then only its export is kept."""
    flags, unbroken = f"--finetune {parent} --checkpoint-interval {updates // 2}", run.beside("unbroken")
    unbroken.train(f"{flags} --max-updates {updates}")
    run.train(f"{flags} --max-updates {updates // 2}")
    shutil.rmtree(parent)
    assert run.train(f"{flags} --max-updates {updates}").new_updates == updates // 2
    runs.assert_same_run(run, unbroken)
    export = run.folder.with_name("export")
    assert command(f"export -m {run.folder} -o {export} --format native").status == 0
    refused = command(f"export -m {run.folder} -o {export}2 --format ctranslate2")
    assert refused.status != 0 and not export.with_name("export2").exists()
    return export


def test_a_text_family(tmp_path, command):
    corpus = runs.write_corpus(tmp_path / "corpus")
    for name in ("train", "val"):
        (corpus / f"{name}.trg").write_text((corpus / f"{name}.src").read_text().upper())
    parent = toy_families.publish(tmp_path / "parent", "toy-text", [*"abcdefghABCDEFGH"], toy_families.WordNetwork)
    assert load(parent).translate(["b a d"]) != ["B A D"]
    run = TextRun(corpus, tmp_path / "model")
    export = tuned_and_exported(run, parent, 40, command)
    assert run.column("chrf-val")[-1] == 100
    assert load(run.folder).translate(["b a d"]) == load(export).translate(["b a d"]) == ["B A D"]
    with serving(f"-m {export} --source-lang en --target-lang de", WITH_ROWS) as server:
        assert server.translate("f a c e") == (200, {"translatedText": "F A C E"})


@pytest.mark.long
def test_a_speech_family(tmp_path, command):
    corpus = speech.write_corpus(tmp_path / "corpus", 200)
    rows = [line.split("\t") for line in (corpus / "val.tsv").read_text().splitlines()[1:]]
    paths, texts = [corpus / name for name, _ in rows], [text for _, text in rows]
    parent = toy_families.publish(tmp_path / "parent", "toy-speech", WORDS, toy_families.spectral_network)
    assert jiwer.wer(texts, load(parent).transcribe(paths)) > 0.9
    run = SpeechRun(corpus, tmp_path / "model")
    export = tuned_and_exported(run, parent, 300, command)
    assert run.column("wer-val")[-1] < 30
    hypotheses = load(export).transcribe(paths)
    assert hypotheses == load(run.folder).transcribe(paths) and jiwer.wer(texts, hypotheses) < 0.3
    with serving(f"-m {export}", WITH_ROWS) as server, paths[0].open("rb") as file:
        client = OpenAI(base_url=f"{server.address}/v1", api_key=KEY)
        assert client.audio.transcriptions.create(model="export", file=file).text == hypotheses[0]

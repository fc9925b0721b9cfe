import ast
import re
import runpy

import pytest
import torch

from sockeye_like import Trainer, load
from sockeye_like.demos.speech import write_recordings
from test.helpers import ROOT
from test.helpers.processes import finish, on_one_machine, python, torchrun
from test.helpers.runs import NO_DROPOUT


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("train", "val"):
        (tmp_path / f"{name}.en").write_text("Two dogs play.\nA man sleeps.\n")
        (tmp_path / f"{name}.de").write_text("Zwei Hunde spielen.\nEin Mann schläft.\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_python_examples(folder, capsys):
    for example in examples("python.md"):
        exec(example, {})
    printed = capsys.readouterr().out
    assert "saved 1" in printed and "best " in printed and "['Zwei" in printed


def test_the_training_example_twice_in_one_process_under_torchrun(folder):
    training = examples("python.md")[0]
    (folder / "script.py").write_text(training + training.replace("-o model", "-o second"))
    with torchrun(*on_one_machine(2), "script.py") as agent:
        status, output = finish(agent)
    assert status == 0 and output.count("saved 1") == 2 and len(re.findall(r"best \d \[", output)) == 4, output


def test_the_export_example(folder, command, capsys):
    shape = "--num-layers 1 --transformer-model-size 32 --transformer-feed-forward-num-hidden 32"
    training = "--subword unigram --initial-learning-rate 0.01 --max-updates 120 --decode-and-evaluate 0"
    training += f" {NO_DROPOUT} --learning-rate-scheduler-type linear-decay"
    assert command(f"train -s train.en -t train.de -vs val.en -vt val.de -o model {shape} {training}").status == 0
    assert command("export -m model -o exported --dtype int8").status == 0
    exec(examples("decoding.md")[0], {})
    assert capsys.readouterr().out == "Zwei Hunde spielen.\n"


def test_the_example_of_ones_own_model(folder):
    (folder / "spirals.py").write_text(examples("own_model.md")[0])
    ended = python("spirals.py", 2)
    assert ended.returncode == 0 and float(ended.stdout.split()[-1]) > 95, ended.stderr
    assert "2 workers" in (folder / "spirals" / "log").read_text()


def test_the_further_examples_of_ones_own_model(folder):
    names = {"__name__": "example"}
    for example in examples("own_model.md"):
        exec(example, names)
    assert names["trainer"].fit().best_metric > 0.95
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=4, **shape))
    data = [{"input_ids": torch.tensor([1, 2 + label]), "labels": label} for label in (0, 1) * 4]
    settings = {"batch_size": 4, "max_updates": 40, "checkpoint_interval": 40, "initial_learning_rate": 0.02}
    assert Trainer(names["FineTune"](model), data, data, output="bert", **settings).fit().best_metric < 0.2


def test_the_speech_example(folder, command, capsys):
    write_recordings(folder / "val.tsv", 3, seed=0)
    data = "--manifest val.tsv --validation-manifest val.tsv --max-updates 1"
    assert command(f"train --config speech/ctc {data} -o model").status == 0
    exec(examples("transcribing.md")[0], {})
    assert [len(ast.literal_eval(line)) for line in capsys.readouterr().out.splitlines()[:2]] == [3, 2]


def test_the_streaming_example(folder, command, capsys):
    write_recordings(folder / "val.tsv", 3, seed=0)
    data = "--manifest val.tsv --validation-manifest val.tsv --max-updates 1"
    assert command(f"train --config speech/streaming {data} -o model").status == 0
    exec(examples("streaming.md")[0], {})
    assert capsys.readouterr().out.splitlines()[-1] == load("model").transcribe(["val/0.wav"])[0]


def test_the_flag_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "flag_reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "flags.md").read_text(), "run: make reference"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)

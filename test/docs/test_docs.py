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

CHANGELOG = ROOT / "CHANGELOG.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: A bare 0.1 is usually a flag's value, so a number counts only after a word that makes it a release.
OUR_RELEASE = re.compile(
    r"\b(?:releases?|versions?|sockeye.like|since|unlike)\s+v?0\.\d"
    r"|\b(?:models?|runs?|exports?|folders?|states?|those)\s+(?:of|from)\s+0\.\d\b"
    r"|\b(?:first|earlier|previous)\s+release\b"
    r"|\b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,40}\b",
    re.IGNORECASE,
)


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
    training, *_, inference = examples("python.md")
    exec(training + inference, {})
    printed = capsys.readouterr().out
    assert "saved 1" in printed and "best " in printed and "['Zwei" in printed


def worked_example(page, word):
    (example,) = (example for example in examples(page) if word in example)
    assert example.count("\n") < 40
    return example


def test_the_sweep_prunes_its_poor_trials(folder):
    pytest.importorskip("optuna")
    exec(worked_example("python.md", "optuna"), names := {})
    for trial in (trials := names["study"].trials):
        checkpoints = (folder / "sweep" / str(trial.number) / "metrics").read_text().count("\n")
        assert checkpoints == len(trial.intermediate_values) and (checkpoints == 4) == (trial.state.name == "COMPLETE")
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}


def test_each_new_best_model_is_uploaded_and_a_failed_upload_is_made_up_for(folder, command, monkeypatch):
    def in_this_process(words, check):
        assert command(" ".join(words[3:])).status == 0

    monkeypatch.setattr("subprocess.run", in_this_process)
    (folder / "bucket").touch()
    with pytest.raises(NotADirectoryError):
        exec(worked_example("python.md", "class Upload"), {})
    (folder / "bucket").unlink()
    exec(worked_example("python.md", "class Upload"), {})
    assert sorted(path.name for path in (folder / "bucket").iterdir()) == ["params.00001", "params.00002"]
    scores = [
        load(path).score(["A man sleeps."], ["Ein Mann schläft."]) for path in ("uploaded", "bucket/params.00002")
    ]
    assert scores[0] == scores[1]


@pytest.mark.long
def test_the_adapter_example_on_two_workers(folder):
    (folder / "script.py").write_text(worked_example("python.md", "class Adapter"))
    with torchrun(*on_one_machine(2), "script.py") as agent:
        status, output = finish(agent)
    norms = re.findall(r"\] (0\.\d+)$", output, re.MULTILINE)
    assert status == 0 and norms and float(norms[0]) > 0, output
    assert re.search("traced with .*, then DDP", output) and "z-train" in (folder / "adapted" / "metrics").read_text()


@pytest.mark.long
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


@pytest.mark.long
def test_the_custom_model_example(folder):
    (folder / "spirals.py").write_text(examples("own_model.md")[0])
    ended = python("spirals.py", 2)
    assert ended.returncode == 0 and float(ended.stdout.split()[-1]) > 95, ended.stderr
    assert "2 workers" in (folder / "spirals" / "log").read_text()


def test_the_further_custom_model_examples(folder):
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
    exec(worked_example("transcribing.md", ".stream("), {})
    assert capsys.readouterr().out.splitlines()[-1] == load("model").transcribe(["val/0.wav"])[0]


def test_the_flag_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "flag_reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "flags.md").read_text(), "run: make reference"


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_only_the_changelog_names_our_releases(page):
    assert OUR_RELEASE.findall(page.read_text()) == []


@pytest.mark.parametrize(
    ("text", "names_a_release"),
    [
        ("Release\n0.1 lacks it", True),
        ("the exports of 0.2", True),
        ("as in an earlier release", True),
        ("commit bbca146", True),
        ("a dropout of 0.1 with torch 2.13 or Sockeye 3.1.34", False),
        ("MALLOC_TRIM_THRESHOLD_=2147483647", False),
    ],
)
def test_releases_are_told_from_other_numbers(text, names_a_release):
    assert bool(OUR_RELEASE.search(text)) == names_a_release


@pytest.mark.parametrize("page", ["design.md", "extending.md", "gpu.md"])
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", (ROOT / "docs" / page).read_text())
    known = [
        f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}"
        for name in ("sockeye_like", "test", "benchmarks", "arguments")
        for path in (ROOT / name, *(ROOT / name).rglob("*"))
    ]
    assert [
        path for path in paths if path not in ("pretrained/",) and not any(name.endswith(f"/{path}") for name in known)
    ] == []

"""Whatever is stored is checked when it is read, and the damaged file is named."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from sockeye_like import UserError, load
from sockeye_like.storage.weights import load_weights, save_tensors
from sockeye_like.tasks.text import job
from test.helpers import FIXTURES
from test.helpers.disks import flip_a_bit, spoil_a_tensor
from test.helpers.runs import SCRIPTED, assert_same_run, scripted
from test.helpers.stored_formats import train_in


@pytest.fixture
def stored(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "format_2", tmp_path / "stored")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    ("model", "line"),
    [
        ("translation", "translate -m translation -i val.src"),
        ("translation", "score -m translation -s val.src -t val.trg"),
        ("translation", "average translation/params.best -o mean"),
        ("translation", "export -m translation -o exported"),
        ("ctc-crf", "transcribe -m ctc-crf sung/0.wav"),
        ("provisional", "train --finetune provisional -t train.trg -vt val.trg -o tuned --max-updates 1"),
        ("provisional", "train --task lm --params provisional/params.best -t train.trg -vt val.trg -o tuned"),
        (
            "attention",
            "train --task speech -d prepared_speech --validation-manifest sung.tsv --chunk-frames 24 "
            "--teacher-model attention -o student --max-updates 1",
        ),
    ],
)
def test_every_use_of_a_weight_file(stored, command, model, line):
    shutil.copytree(FIXTURES / "format_1" / "attention", "attention")
    spoil_a_tensor(stored / model / "params.best")
    result = command(line)
    assert result.status == 2 and f"{model}/params.best" in result.err


@pytest.mark.parametrize("model", ["sockeye_model", "format_1/translation"])
def test_weights_that_others_wrote(tmp_path, model):
    folder = shutil.copytree(FIXTURES / model, tmp_path / "model")
    spoil_a_tensor(folder / "params.best")
    with pytest.raises(UserError, match="params.best.*checksum"):
        load(folder)


def test_zeros_anywhere_in_a_weight_file(tmp_path):
    path = tmp_path / "params"
    save_tensors({"one": torch.rand(500), "other": torch.rand(500)}, path)
    content = path.read_bytes()
    for start in range(0, len(content), 100):
        path.write_bytes((content[:start] + bytes(200) + content[start + 200 :])[: len(content)])
        with pytest.raises(UserError, match=str(path)):
            load_weights(path)


def test_files_without_checksums_open_but_ours_always_have_them(tmp_path):
    weights = {"one": torch.rand(50)}
    torch.save(weights, tmp_path / "legacy", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights, tmp_path / "unchecked")
        save_tensors(weights, tmp_path / "ours")
    finally:
        torch.serialization.set_crc32_options(True)
    reads_legacy = torch.__version__ < "2.16"
    if not reads_legacy:
        with pytest.raises(UserError, match="legacy.* 1.6"):
            load_weights(tmp_path / "legacy")
    for name in ["unchecked", "ours", *(["legacy"] if reads_legacy else [])]:
        torch.testing.assert_close(load_weights(tmp_path / name), weights)
    spoil_a_tensor(tmp_path / "ours")
    with pytest.raises(UserError, match=f"{tmp_path}/ours"):
        load_weights(tmp_path / "ours")


def test_the_final_average_leaves_a_damaged_checkpoint_out_of_params_best(run):
    def spoil(number):
        if number == 3:
            spoil_a_tensor(run.folder / "params.00001")

    flags = f"{SCRIPTED} --max-updates 3 --average-best 3"
    assert run.train(flags, metrics=scripted(1, 2, 3, 9), checkpoint_callback=spoil).average_metric is None
    assert re.search("WARNING.*params.00001", run.log) and not (run.folder / "params.average").exists()


@pytest.mark.parametrize(
    "name",
    ["translation/config", "translation/vocab.src.0.json", "translation/subword.model", "ctc-crf/labels.npz"]
    + ["ctc-crf/vocab.trg.0.json", "provisional/checksums.sha256"],
)
def test_the_small_files_of_a_model(stored, name):
    if name.endswith("sha256"):
        os.truncate(name, 30)
    else:
        flip_a_bit(stored / name)
    with pytest.raises(UserError, match=name):
        load(Path(name).parent)


def test_further_files_of_a_task(run, monkeypatch):
    real, name = job.Job, "tokenizer/added tokens.json"
    monkeypatch.setattr(job, "Job", lambda files, **others: real(files={**files, name: b"{}"}, **others))
    run.train("--max-updates 1 --execution eager")
    load(run.folder)
    (run.folder / name).write_text("[]")
    with pytest.raises(UserError, match=name):
        load(run.folder)
    (run.folder / name).unlink()
    with pytest.raises(UserError, match=name):
        load(run.folder)


def test_what_a_user_may_change_in_a_model(stored, command):
    folder = stored / "translation"
    if shutil.which("sha256sum"):
        subprocess.run(["sha256sum", "--quiet", "--check", "checksums.sha256"], cwd=folder, check=True)
    expected = load(folder).translate(["a b"])
    shutil.copy(folder / "params.best", "other")
    assert command("average other other -o translation/params.best").status == 0
    for name in ("config", "vocab.trg.0.json", "checksums.sha256"):
        (folder / name).write_bytes((folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert load(folder).translate(["a b"]) == expected
    (folder / "config").write_text((folder / "config").read_text() + "# mine\n")
    with pytest.raises(UserError, match="config.*checksums.sha256"):
        load(folder)
    lines = (folder / "checksums.sha256").read_text().splitlines()
    (folder / "checksums.sha256").write_text("\n".join(line for line in lines if not line.endswith("config")))
    assert load(folder).translate(["a b"]) == expected


@pytest.mark.parametrize(("data", "run"), [("prepared_text", "translation"), ("prepared_speech", "ctc-crf")])
def test_each_file_of_prepared_data(stored, data, run):
    paths = sorted((stored / data).iterdir())
    assert len(paths) >= 10
    for path in paths:
        content = path.read_bytes()
        flip_a_bit(path)
        with pytest.raises(UserError, match=f"(?s){data}.*{path.name}.*prepare_data"):
            train_in(stored, run, "--dry-run")
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "run"), [("prepared_text/target.ids", "translation"), ("prepared_speech/source.features", "ctc-crf")]
)
def test_a_block_that_training_comes_to(stored, name, run):
    flip_a_bit(stored / name)
    with pytest.raises(UserError, match=f"{Path(name).name}.* byte 0"):
        train_in(stored, run, "--max-updates 30")


def test_a_data_json_that_is_still_json(stored):
    path = stored / "prepared_speech" / "data.json"
    content = json.loads(path.read_text())
    for change in ({"mean": [0.0] * 8}, {"format": 1}):
        path.write_text(json.dumps(content | change))
        with pytest.raises(UserError, match="data.json"):
            train_in(stored, "ctc-crf")


def test_a_resume_makes_again_what_it_can(run):
    unbroken, flags = run.beside("unbroken"), "--subword bpe --subword-vocab-size 30 --execution eager"
    unbroken.train(f"{flags} --max-updates 10")
    run.train(f"{flags} --max-updates 5")
    flip_a_bit(run.folder / "training_state" / "data" / "target.ids")
    flip_a_bit(run.folder / "vocab.trg.0.json")
    os.truncate(run.folder / "checksums.sha256", 30)
    run.train(f"{flags} --max-updates 10")
    assert re.search("WARNING.*target.ids", run.log)
    assert_same_run(run, unbroken)
    assert load(run.folder).translate(["a b"]) == load(unbroken.folder).translate(["a b"])


def test_the_validation_features_of_a_run_are_made_again(stored):
    path = stored / "ctc-crf" / "training_state" / "data" / "validation" / "source.features"
    flip_a_bit(path)
    damaged = path.read_bytes()
    train_in(stored, "ctc-crf")
    assert "source.features" in (stored / "ctc-crf" / "log").read_text() and path.read_bytes() != damaged


def test_data_that_comes_out_with_another_vocabulary_is_refused(run, monkeypatch):
    run.train("--max-updates 1")
    before = (run.folder / "vocab.trg.0.json").read_bytes()
    shutil.rmtree(run.folder / "training_state" / "data")
    monkeypatch.setattr("sockeye_like.tokenizers.vocabulary._SPARE_TOKEN", re.compile("A"))
    with pytest.raises(UserError, match=r"vocab\.\w+\.0\.json"):
        run.train("--max-updates 2")
    assert (run.folder / "vocab.trg.0.json").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config", lambda text: text.replace("    num_embed: 4", "    num_embed: four"), "config.*'four'"),
        ("checksums.sha256", lambda _: f"{'0' * 64}  {'a' * 5000}", "a{5000}"),
    ],
)
def test_nonsense_in_a_models_small_files(tmp_path, name, change, message):
    folder = shutil.copytree(FIXTURES / "sockeye_factored_model", tmp_path / "model")
    (folder / name).write_text(change((folder / "config").read_text()))
    with pytest.raises(UserError, match=message):
        load(folder)

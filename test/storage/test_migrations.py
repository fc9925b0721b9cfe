"""A stored file that has been migrated has every key that is written now, and means what it meant."""

import json
import shutil

import pytest
import yaml

from sockeye_like import UserError, load
from sockeye_like.data.text.prepared import TextInfo
from sockeye_like.storage.migrations import CONFIG_FORMAT, migrate_config, migrate_prepared
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.storage.weights import followed
from test.helpers import FIXTURES
from test.helpers.speech import SpeechRun, write_corpus
from test.helpers.stored_formats import PREPARED, train_in


def keys_of(content, *groups):
    return {*content, *((group, key) for group in groups for key in content[group])}


@pytest.mark.parametrize("name", ["format_1/translation", "format_1/lm", "format_2/translation", "exports/native"])
def test_a_text_config_gains_every_key(trained, name):
    written = yaml.safe_load((trained.folder / "config").read_text())
    assert written["format"] == CONFIG_FORMAT and migrate_config(written) == written
    migrated = ModelDir.open(FIXTURES / name).config
    assert keys_of(migrated, "model", "languages") == keys_of(written, "model", "languages")


def test_a_speech_config_gains_every_key(tmp_path):
    run = SpeechRun(write_corpus(tmp_path / "corpus", 4), tmp_path / "model")
    run.train("--max-updates 1 --execution eager")
    written = yaml.safe_load((run.folder / "config").read_text())
    assert keys_of(ModelDir.open(FIXTURES / "format_1" / "ctc-crf").config, "model") == keys_of(written, "model")


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_prepared_text_gains_every_key(command, tmp_path, monkeypatch, name):
    monkeypatch.chdir(FIXTURES / name)
    assert command(f"prepare_data {PREPARED['prepared_text']} -o {tmp_path}").status == 0
    written = json.loads((tmp_path / "data.json").read_text())
    migrated = migrate_prepared(json.loads((FIXTURES / name / "prepared_text" / "data.json").read_text()))
    assert migrate_prepared(written) == written and migrated["recipe"] == written["recipe"] | {"cleaning_rules": 1}
    assert keys_of(migrated, "statistics") == keys_of(written, "statistics")


def test_a_resume_keeps_the_data_that_an_earlier_release_encoded(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_2", tmp_path / "stored")
    data = folder / "provisional" / "training_state" / "data"
    before = (data / "data.json").read_bytes()
    assert train_in(folder, "provisional", "--max-updates 8").updates == 8
    assert (data / "data.json").read_bytes() == before and not TextInfo.read(data, "lm").recipe["clean"]


def test_a_config_that_cannot_be_migrated_is_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_1" / "lm", tmp_path / "model")
    (folder / "config").write_text("format: 1\ntask: lm\nmodel: 3\n")
    with pytest.raises(UserError, match="model/config"):
        load(folder)


@pytest.mark.parametrize(("number", "expected"), [(1, "params.00001"), (99, "params.best")])
def test_a_best_link_of_a_newer_format_is_ignored(tmp_path, number, expected):
    (tmp_path / "params.00001").write_text("weights")
    (tmp_path / "best.json").write_text(json.dumps({"format": number, "file": "params.00001", "fingerprint": None}))
    assert followed(tmp_path / "params.best") == tmp_path / expected

import json
import shutil

import pytest
import torch
import yaml

from sockeye_like import UserError
from sockeye_like.config.options import flat_values
from sockeye_like.storage.migrations import migrate_origins, migrate_state
from sockeye_like.tasks.arguments import read_train_settings
from sockeye_like.train import TrainConfig, train
from test.helpers import FIXTURES


def with_old_names(values):
    renamed = {"teacher_model": "twin_model", "--teacher-model": "--twin-model"}
    return {renamed.get(name, name): value for name, value in values.items()}


def test_a_state_gets_the_present_names_and_is_not_modified():
    state = torch.load(FIXTURES / "format_1/ctc-crf/training_state/state.000001.pt", weights_only=True)
    state |= {"arguments": {"twin_model": "t", "twin_weight": 0.5, "update_interval": 3}, "workers": 2}
    state["inputs"] = {"--twin-model": "digest"}
    migrated = migrate_state(state)
    assert migrated["arguments"] == {
        "teacher_model": "t",
        "teacher_weight": 0.5,
        "update_interval": 3,
        "batches_per_update": 6,
    }
    assert migrated["inputs"] == {"--teacher-model": "digest"} and migrated["learner"] is state["learner"]
    assert "twin_model" in state["arguments"]


def test_origins_are_assumed_only_where_none_are_stored():
    stored = {"presets": [], "sources": {"optimizer": "typed"}}
    assert migrate_origins(stored, ["a/b"], ["optimizer"]) == stored
    assumed = {"optimizer": "preset", "update_interval": "preset"}
    assert migrate_origins(None, ["a/b"], ["optimizer"]) == {"presets": ["a/b"], "sources": assumed}
    assert migrate_origins(None, [], ["optimizer"]) == {"presets": [], "sources": {}}


def test_a_run_without_origins_keeps_its_presets_accumulation_beside_a_typed_batch_size(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES / "preset_run", tmp_path / "stored"))
    arguments = folder / "model" / "args.yaml"
    arguments.write_text(yaml.safe_dump(yaml.safe_load(arguments.read_text()) | {"update_interval": 8}))
    words = [*json.loads((folder / "expected.json").read_text())["command"].split(), "--batch-size", "8"]
    assert flat_values(read_train_settings(words))["update_interval"] == 8
    assert flat_values(read_train_settings([*words, "--update-interval", "1"]))["update_interval"] == 1


def test_a_run_with_a_twin_resumes_by_the_new_flag_and_by_its_argument_file(run, trained):
    flags = f"--teacher-model {trained.folder}"
    run.train(f"{flags} --max-updates 1")
    arguments = run.folder / "args.yaml"
    for updates, words in ((2, run.words(flags)), (3, ["--config", arguments])):
        arguments.write_text(yaml.safe_dump(with_old_names(yaml.safe_load(arguments.read_text()))))
        for path in (run.folder / "training_state").glob("state.*.pt"):
            state = torch.load(path)
            state |= {key: with_old_names(state[key]) for key in ("arguments", "inputs")}
            assert "--twin-model" in state["inputs"]
            torch.save(state, path)
        train([*words, "--max-updates", updates])
        assert run.column("updates")[-1] == updates


def test_a_released_argument_file_is_a_config(tmp_path):
    text = (FIXTURES / "format_1" / "ctc-crf" / "args.yaml").read_text()
    (tmp_path / "args.yaml").write_text(text.replace("twin_weight: 0.01", "twin_weight: 0.5"))
    assert TrainConfig(config=tmp_path / "args.yaml").teacher_weight == 0.5


def test_the_old_names_work_nowhere_else(run, text_file):
    for flags in ("--twin-model t", f"--config {text_file('twin_weight: 0.5')}"):
        with pytest.raises(UserError, match="twin"):
            read_train_settings(run.words(flags))
    with pytest.raises(TypeError, match="twin_model"):
        TrainConfig(twin_model="t")

"""States that lack keys of the present format, or have them under other names."""

import pytest
import torch

from sockeye_like.storage.migrations import migrate_state, weight_files_of
from test.helpers import FIXTURES

pytestmark = pytest.mark.eager

GROUPS = [{"lr": 0.05, "initial_lr": 0.1}]


def stored(path):
    return torch.load(FIXTURES / path, weights_only=True)


@pytest.fixture
def oldest():
    return stored("format_1/ctc-crf/training_state/state.000001.pt")


def test_a_new_state_needs_no_migration_and_every_stored_one_gets_its_keys(run):
    run.train("--max-updates 1")
    new = torch.load(run.states()[-1], weights_only=True)
    migrated = migrate_state(new)
    assert migrated.keys() == new.keys()
    assert all(migrated[key] == new[key] for key in ("arguments", "inputs", "progress", "schedule"))
    paths = list(FIXTURES.rglob("state.*.pt"))
    assert paths and all(migrate_state(stored(path)).keys() == new.keys() for path in paths)


def test_renamed_settings(oldest):
    state = migrate_state(oldest | {"inputs": {"--twin-model": "digest"}})
    assert state["inputs"] == {"--teacher-model": "digest"} and state["arguments"]["teacher_weight"] == 0.01
    assert not [name for name in state["arguments"] if "twin" in name]


@pytest.mark.parametrize(
    ("scheduler", "given"),
    [
        (None, {"lr of group 0": "0.05", "initial_lr of group 0": "0.1"}),
        ({"gamma": 0.5}, {"initial_lr of group 0": "0.1"}),
    ],
)
def test_a_custom_schedule_without_its_given_settings(oldest, scheduler, given):
    state = migrate_state(oldest | {"schedule": {"groups": GROUPS, "scheduler": scheduler}})
    assert state["schedule"]["given"] == given


def test_the_weight_files_of_a_run_without_a_record(oldest):
    assert weight_files_of(oldest) == ["params.00000", "params.00001"]
    oldest["history"]["provisional"], oldest["arguments"]["average_best"] = {"updates": 7}, 2
    assert weight_files_of(oldest)[2:] == ["params.00002", "params.average"]

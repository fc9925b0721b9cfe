"""MLflow on a local store, Weights & Biases offline, and a tracker of the tests' own for the faults."""

import json
import os
import shutil
import signal
import socket
import struct
import sys

import pytest

from sockeye_like import Interrupted, UserError
from sockeye_like.core.tracker_names import TRACKERS, TrackerSpec
from sockeye_like.training.reporting.trackers.relay import Relay
from test.helpers import FIXTURES
from test.helpers.faults import signalled_after
from test.helpers.file_tracker import calls_in
from test.helpers.processes import in_processes, succeed, wait_until
from test.helpers.runs import assert_same_run

pytestmark = pytest.mark.eager

FILE_TRACKER = TrackerSpec("Files", "test.helpers.file_tracker:FileTracker", "numpy")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """No library may look for a server, or write outside this folder."""
    for name, value in {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_EXPERIMENT_NAME": "letters",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        **dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "FILE_TRACKER"), str(tmp_path)),
    }.items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.fixture
def files(monkeypatch):
    """``--tracker mlflow`` writes to files."""
    monkeypatch.setitem(TRACKERS, "mlflow", FILE_TRACKER)


def logged(store, key):
    return [(call["update"], call["scalars"][key]) for call in calls_in(store) if key in call.get("scalars", ())]


def wandb_records(folder):
    """Its log is LevelDB's: blocks of 32 KB, with records that may go on in the next."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, pending = next(folder.glob("*.wandb")).read_bytes(), 7, b""
    while place + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, place)
        pending, place = pending + content[place + 7 : place + 7 + size], place + 7 + size
        place += -place % 2**15 if -place % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def train_with(environment, run, flags):
    os.environ.update(environment)
    run.train(flags)


@pytest.mark.long
def test_the_real_libraries_get_one_run_from_two_launches(run, store):
    mlflow = pytest.importorskip("mlflow")
    flags = "--tracker mlflow wandb --log-interval 2 --env MY_TOKEN=hush"
    with signalled_after(7), pytest.raises(Interrupted):
        run.train(f"{flags} --max-updates 8")
    wait_until(lambda: (run.folder / "training_state/tracker.mlflow.json").exists())
    succeed(2, train_with, dict(os.environ), run, f"{flags} --max-updates 10")
    perplexities = list(zip((5, 10), run.column("perplexity-val"), strict=True))

    client = mlflow.MlflowClient()
    (tracked,) = client.search_runs([client.get_experiment_by_name("letters").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "perplexity-val")
    assert sorted((point.step, point.value) for point in history) == perplexities
    assert tracked.data.metrics["final/perplexity-val"] == min(run.column("perplexity-val"))
    assert (tracked.info.status, tracked.data.params["max_updates"], tracked.data.tags["max_updates"]) == (
        "FINISHED", "8", "10",
    )  # fmt: skip
    assert "hush" not in str(tracked.data.params) and tracked.info.run_id in run.log and "lacks" not in run.log

    launches = [list(wandb_records(folder)) for folder in sorted(store.glob("wandb/offline-run-*"))]
    records = [record for launch in launches for record in launch]
    assert len(launches) == 2 and len({record.run.run_id for record in records if record.HasField("run")}) == 1
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    assert [(row["update"], row["perplexity-val"]) for row in rows if "perplexity-val" in row] == perplexities
    settings = {item.key: item.value_json for record in records for item in record.config.update}
    assert settings["max_updates"] == "10"
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [255, 0]


@pytest.mark.long
def test_an_mlflow_server_that_is_down_is_named_without_its_password(run, monkeypatch):
    pytest.importorskip("mlflow")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hush@127.0.0.1:{closed.getsockname()[1]}")
        assert run.train("--max-updates 5 --tracker mlflow").updates == 5
    assert run.log.count("MLflow cannot be reached") == 1 and "MLflow lacks part" in run.log and "hush" not in run.log


@pytest.mark.parametrize("fault", ["down", "stuck"])
def test_a_bad_tracker_changes_nothing_and_catches_up_when_the_command_is_repeated(run, store, files, fault):
    plain, flags = run.beside("plain"), "--max-updates 10"
    plain.train(flags)
    (store / fault).touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "sockeye_like.training.reporting.trackers.group._MOST_SECONDS_AT_THE_END", 1 + 59 * (fault == "down")
        )
        run.train(f"{flags} --tracker mlflow")
    assert_same_run(run, plain)
    assert not logged(store, "perplexity-val") and "Files lacks part" in run.log
    (store / fault).unlink()
    run.train(f"{flags} --tracker mlflow --seed 9")
    assert calls_in(store)[0]["settings"]["seed"] == 1
    assert logged(store, "perplexity-val") == list(zip((5, 10), run.column("perplexity-val"), strict=True))


def test_an_outage_in_mid_run_loses_and_repeats_nothing(run, store, files):
    def fail_and_recover(event):
        if event.checkpoint == 1:
            wait_until(lambda: logged(store, "perplexity-val"))
            (store / "down").touch()
        elif event.checkpoint == 2:
            wait_until(lambda: "cannot be reached" in run.log)
            (store / "down").unlink()
        else:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run.train("--max-updates 15 --tracker mlflow", callbacks=[fail_and_recover])
    assert [update for update, _ in logged(store, "perplexity-val")] == [5, 10, 15]
    assert calls_in(store)[-1]["status"] == "failed" and len({call["id"] for call in calls_in(store)}) == 1


def die_at_a_checkpoint(store, run):
    TRACKERS["mlflow"], os.environ["FILE_TRACKER"] = FILE_TRACKER, str(store)
    run.train("--max-updates 9 --tracker mlflow", callbacks=[lambda _: os.kill(os.getpid(), signal.SIGKILL)])


@pytest.mark.long
def test_a_killed_run_is_ended_in_the_tracker_and_an_overwritten_one_is_a_new_run(run, store, files):
    assert in_processes(1, die_at_a_checkpoint, store, run).statuses == [-signal.SIGKILL]
    wait_until(lambda: any(call.get("status") == "interrupted" for call in calls_in(store)))
    for flags in ("", "--overwrite-output"):
        run.train(f"--max-updates 9 --tracker mlflow {flags}")
    first, second, third = (call["id"] for call in calls_in(store) if "status" in call)
    assert first == second != third


def test_a_stored_queue_is_delivered_from_where_it_stood(store, files):
    """Its last line is cut short, as by a kill."""
    shutil.copytree(FIXTURES / "tracker_queue", store / "model" / "training_state")
    relay = Relay("mlflow", store / "model", 60)
    relay.start({}, 10)
    relay.log({"loss": 1.0}, 15, 0.0)
    relay.end("finished")
    assert logged(store, "loss") == [(10, 2.0), (15, 1.0)] and {call["id"] for call in calls_in(store)} == {"stored"}


def test_the_sender_imports_nothing_from_the_working_folder(store, files, monkeypatch):
    (store / "model" / "training_state").mkdir(parents=True)
    (store / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.setattr(sys, "path", [os.path.abspath(folder) for folder in sys.path])
    monkeypatch.chdir(store)
    relay = Relay("mlflow", store / "model", 60)
    relay.start({}, 0)
    relay.log({"loss": 1.0}, 5, 0.0)
    relay.end("finished")
    assert logged(store, "loss") == [(5, 1.0)]


def test_a_missing_library_is_refused_before_any_work(run, monkeypatch):
    monkeypatch.setitem(TRACKERS, "wandb", TRACKERS["wandb"]._replace(library="absent"))
    with pytest.raises(UserError, match=r"sockeye-like\[wandb\]"):
        run.train("--tracker wandb --dry-run")

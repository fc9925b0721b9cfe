"""What a model folder says of its run is true, and a run touches only the files that it wrote."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
import torch
import yaml

from sockeye_like import Interrupted, RunFailed, UserError
from sockeye_like.config.secrets import masked_words, without_secrets
from sockeye_like.training.checkpointer import Checkpointer
from sockeye_like.training.reporting.launches import LaunchRecord
from sockeye_like.training.run_state import RunState
from test.helpers.runs import SCRIPTED, assert_same_run, scripted
from test.helpers.training import launches

pytestmark = pytest.mark.eager

OTHER = "--seed 77 --batch-size 4"


def history(run):
    return [(line["status"], line["first_update"], line["updates"]) for line in launches(run)]


def claims(run):
    """The seed and the batch size, by args.yaml and by the newest state."""
    records = yaml.safe_load((run.folder / "args.yaml").read_text()), torch.load(run.states()[-1])["arguments"]
    return {(record["seed"], record["batch_size"]) for record in records}


def fail(*_):
    raise RunFailed("Made to fail.")


def test_a_finished_run_given_other_settings_keeps_its_record(run):
    first = run.train("--max-updates 3")
    before = {name: (run.folder / name).read_bytes() for name in ("args.yaml", "config", "params.00001")}
    again = run.train(f"--max-updates 3 {OTHER} --dtype float16")
    assert (first.trained, first.new_updates, again.trained, again.updates) == (True, 3, False, 3)
    assert before == {name: (run.folder / name).read_bytes() for name in before}
    assert not run.train(f"--max-updates 9 {OTHER} --dry-run").trained and claims(run) == {(1, 8)}
    assert run.train(f"--max-updates 5 {OTHER}").new_updates == 2 and claims(run) == {(77, 4)}
    assert history(run) == [("finished", 0, 3), ("finished", 3, 0), ("finished", 3, 2)]
    assert [line["settings"].get("seed") for line in launches(run)] == [None, 77, 77]


def test_a_launch_that_saves_no_update_claims_nothing(run, monkeypatch):
    def stop(_):
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(Interrupted):
        run.train("--max-updates 9 --log-interval 2", update_callbacks=[stop])
    with monkeypatch.context() as patch, pytest.raises(RunFailed):
        patch.setattr(Checkpointer, "save_checkpoint", fail)
        run.train(f"--max-updates 9 {OTHER}")
    assert claims(run) == {(1, 8)}
    # This launch saves a state, for the checkpoint that ends the run.
    assert not run.train(f"--max-updates 2 {OTHER}").trained and run.column("updates") == [2]
    assert claims(run) == {(1, 8)}
    assert history(run) == [("interrupted", 0, 2), ("failed", 2, 0), ("finished", 2, 0)]
    run.train("--max-updates 9")
    (unbroken := run.beside("unbroken")).train("--max-updates 9")
    assert_same_run(run, unbroken)


def test_a_kill_just_after_a_save_is_made_good_by_the_next_launch(run, monkeypatch):
    run.train("--max-updates 2")
    killed, commit = run.beside("killed"), Checkpointer._record

    def copy_then_record(self, state):
        shutil.copytree(run.folder, killed.folder, symlinks=True)
        commit(self, state)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpointer, "_record", copy_then_record)
        run.train(f"--max-updates 5 {OTHER}")
    assert history(killed)[-1] == ("running", 2, 0)
    killed.train("--max-updates 5")
    assert history(killed)[1:] == [("killed", 2, 3), ("finished", 5, 0)] and claims(killed) == {(77, 4)}


def test_args_yaml_follows_a_fall_back_to_the_state_before(run):
    run.train("--max-updates 2")
    run.train(f"--max-updates 3 {OTHER}")
    run.states()[-1].unlink()
    run.train(f"--max-updates 2 {OTHER}")
    assert claims(run) == {(1, 8)}


def test_a_line_has_the_command_and_the_machine_and_no_secret_is_stored_or_exported(run, command, monkeypatch):
    flags = "--max-updates 1 --gradient-norm-order inf --env HF_TOKEN=hunter2,OMP_PROC_BIND=false"
    monkeypatch.setattr(sys, "orig_argv", ["python", "my größe\udcff.py", "--api-key", "hunter2"])
    seen = []
    run.train(flags, checkpoint_callback=lambda _: seen.append(os.environ["HF_TOKEN"]))
    (line,) = launches(run)
    assert seen == ["hunter2"] and line["command"] == "python 'my größe\udcff.py' --api-key '***'"
    assert line["arguments"] == run.words(flags.replace("hunter2", "***"))
    assert line["settings"]["env"] == "OMP_PROC_BIND=false" and line["settings"]["gradient_norm_order"] == "inf"
    assert line["versions"]["torch"] == torch.__version__ and line["started"] <= line["ended"]
    assert (line["workers"], line["torchrun"], line["hardware"][0]["devices"]) == (1, None, ["cpu"])
    run.train(flags.replace("hunter2", "hunter2b").replace("updates 1", "updates 2"))
    assert not [path for path in run.folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    shipped = run.folder.with_name("shipped")
    assert command(f"export -m {run.folder} -o {shipped} --format native").status == 0
    assert not [path for path in shipped.rglob("*") if path.is_file() and b"first_update" in path.read_bytes()]


@pytest.mark.parametrize(
    ("given", "shown", "kept"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1,WANDB_API_KEY=a,b", "CUDA_VISIBLE_DEVICES=0,1,WANDB_API_KEY=***", 1),
        ("TOKENIZERS_PARALLELISM=false,PGPASSWORD=x", "TOKENIZERS_PARALLELISM=false,PGPASSWORD=***", 1),
        ("AWS_SECRET_ACCESS_KEY=a=b", "AWS_SECRET_ACCESS_KEY=***", 0),
        ("https_proxy=http://me:pw@proxy:80", "https_proxy=http://***@proxy:80", 0),
    ],
)
def test_what_counts_as_a_secret(given, shown, kept):
    assert masked_words(["--env", given, f"--env={given}"]) == ["--env", shown, f"--env={shown}"]
    assert without_secrets(given) == (shown.rpartition(",")[0] if kept else None)


def test_a_torn_line_stays_on_a_line_of_its_own(tmp_path):
    (tmp_path / "launches.jsonl").write_bytes(b'{"status": "finished"}\n{"status": "runn\xc3')
    LaunchRecord(tmp_path, {}, 4)
    *earlier, new = (tmp_path / "launches.jsonl").read_bytes().splitlines()
    assert earlier == [b'{"status": "finished"}', b'{"status": "runn\xc3'] and json.loads(new)["first_update"] == 4


def test_an_overwrite_starts_a_new_history_and_a_refusal_is_noted(run, monkeypatch):
    run.train("--max-updates 2")
    monkeypatch.setattr(RunState, "advance", lambda _: (_ for _ in ()).throw(UserError("Bad data.")))
    with pytest.raises(UserError):
        run.train("--max-updates 2 --overwrite-output")
    assert history(run) == [("refused", 0, 0)]


@pytest.mark.parametrize("has_record", [True, False])
def test_pruning_deletes_only_what_the_run_wrote(run, has_record):
    flags = f"{SCRIPTED} --keep-last-params 1"
    run.train(f"{SCRIPTED} --max-updates 2", metrics=scripted(1, 2))
    names = ["params.00002.keep", "params.2024", "params.02024", "decode.output.0.00001.fixed"]
    names += [f"training_state/{name}" for name in ("notes.shards", "old.shards/a", "state.2024.pt", "best.1.pt")]
    if has_record:
        names.append("params.00001")
    else:
        (run.folder / "training_state" / "weights.json").unlink()
    for name in names:
        (run.folder / name).parent.mkdir(exist_ok=True)
        torch.save({"mine": torch.ones(1)}, run.folder / name)
    run.train(f"{flags} --max-updates 3", metrics=scripted(3))
    # A name that pruning has freed
    torch.save({"mine": torch.ones(1)}, run.folder / "params.00000")
    run.train(f"{flags} --max-updates 4", metrics=scripted(4))
    assert all("mine" in run.weights(name) for name in (*names, "params.00000"))
    ours = [number for number in range(5) if (run.folder / f"params.{number:05d}").exists()]
    assert ours == ([0, 1, 4] if has_record else [0, 4])


def test_an_overwrite_keeps_a_users_weights(run, command):
    run.train("--max-updates 10")
    assert command(f"average {run.folder} -n 2 -o {run.folder / 'params.average'}").status == 0
    mine = run.weights("params.average")
    run.train("--max-updates 5 --overwrite-output")
    torch.testing.assert_close(run.weights("params.average.kept1"), mine, rtol=0, atol=0)
    names = sorted(path.name for path in run.folder.glob("params.*"))
    assert names == ["params.00000", "params.00001", "params.average.kept1", "params.best"]


def test_a_users_weights_are_not_replaced(run, command):
    run.train("--max-updates 10")
    for name in ("params.average", "params.00003"):
        assert command(f"average {run.folder} -n 2 -o {run.folder / name}").status == 0
    mine = run.weights("params.average")
    assert run.train("--max-updates 15 --average-best 3").average_metric is None
    for name in ("params.average", "params.00003.kept1"):
        torch.testing.assert_close(run.weights(name), mine, rtol=0, atol=0)
    assert re.search(r"replace .*params\.average", run.log) and "kept as params.00003.kept1" in run.log
    (run.folder / "params.average").unlink()
    for count in (2, 3):
        run.train(f"--max-updates 15 --average-best {count}")
    assert run.log.count("The average of") == 2

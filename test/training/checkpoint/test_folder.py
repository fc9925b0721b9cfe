import shutil

import pytest

from sockeye_like import UserError
from test.helpers.runs import Run, contents
from test.helpers.training import resumed_at

pytestmark = pytest.mark.eager


def test_a_second_run_on_the_folder_is_refused_at_once(run):
    refusals = []

    def intrude(_):
        for flags in ("", "--overwrite-output"):
            with pytest.raises(UserError, match=str(run.folder)) as caught:
                run.train(f"--max-updates 9 {flags}")
            refusals.append(caught)

    assert run.train("--max-updates 5", checkpoint_callback=intrude).checkpoint == 1
    assert len(refusals) == 2 and run.weights("params.best")


def test_overwriting_deletes_the_run_and_nothing_of_the_users(run):
    run.train("--max-updates 10")
    (run.folder / "notes.txt").write_text("mine")
    assert run.train("--max-updates 2 --overwrite-output --num-layers 2").updates == 2
    assert run.checkpoints_kept() == [0, 1] and "update 10" not in run.log
    assert (run.folder / "notes.txt").read_text() == "mine"


def test_overwriting_waits_until_the_input_has_been_checked(run, tmp_path):
    run.train("--max-updates 5")
    (tmp_path / "short").write_text("a\n")
    with pytest.raises(UserError, match="has 20 lines, but .* has 1"):
        run.train(f"--overwrite-output -vt {tmp_path}/short")
    assert run.weights("params.best")


@pytest.mark.parametrize("variable", ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"])
def test_a_restart_resumes_despite_overwrite_output(run, monkeypatch, variable):
    run.train("--max-updates 5 --overwrite-output")
    monkeypatch.setenv(variable, "1")
    run.train("--max-updates 7 --overwrite-output")
    assert resumed_at(run) == [5] and run.column("updates") == [5, 7]


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("thesis.tex", "--overwrite-output", "--overwrite-output"),
        ("config", "", "model/config"),
        ("params.best", "", "--overwrite-output"),
    ],
)
def test_a_folder_that_is_no_run_is_left_alone(run, name, flags, message):
    run.folder.mkdir()
    (run.folder / name).write_text("mine")
    before = contents(run.folder)
    with pytest.raises(UserError, match=message):
        run.train(f"--max-updates 1 {flags}")
    assert contents(run.folder) == before


def test_a_model_folder_that_holds_the_corpus_is_not_overwritten(run):
    run.train("--max-updates 1")
    inside = Run(shutil.copytree(run.corpus, run.folder / "corpus"), run.folder)
    with pytest.raises(UserError, match="--overwrite-output.*model/corpus"):
        inside.train("--max-updates 1 --overwrite-output")


def test_empty_validation_files_are_refused_at_the_start(run, tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(UserError, match="hold no line"):
        run.train(f"-vs {tmp_path}/empty -vt {tmp_path}/empty")
    assert run.checkpoints_kept() == []

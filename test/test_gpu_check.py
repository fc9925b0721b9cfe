"""The GPU check must survive its parts, and fail where it should. `make rehearse-gpu` runs the real parts."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.gpu import gradients, resuming
from benchmarks.gpu.bench import Bench, Skip, require_at_most
from benchmarks.gpu.corpus import Corpus
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import CASES_NAME, Part, run_parts
from sockeye_like.core import extras
from sockeye_like.training import passes
from sockeye_like.training.precision.modes import WorkingCopies
from test.helpers import ROOT
from test.helpers.processes import python


def mixed(bench):
    with bench.case("not a number") as figures:
        require_at_most(figures, "error", float("nan"), 1)
    with bench.case("impossible"):
        raise Skip("It needs more.")
    with bench.case("right") as figures:
        require_at_most(figures, "error", 0.5, 1)
    importlib.import_module("no_such_library")


def crashing(bench):
    with bench.case("first"):
        pass
    with bench.case("second"):
        os.kill(os.getpid(), signal.SIGSEGV)


def leaving(bench):
    sys.exit(0)


def hanging(bench, note):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    Path(note).write_text(str(child.pid))
    child.wait()


def reading_the_report(bench, path):
    with bench.case("so far") as figures:
        figures["statuses"] = [part["status"] for part in json.loads(Path(path).read_text())["parts"].values()]


def part(function, *arguments, **settings):
    return Part(function.__name__, f"{__name__}:{function.__name__}", tuple(map(str, arguments)), **settings)


def checked(tmp_path, parts, seconds=300):
    report = Report(tmp_path / "report.json", [one.name for one in parts], is_rehearsal=False)
    run_parts(parts, tmp_path, report, seconds, use_cpu=False)
    return report.has_passed, json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)["parts"]


def statuses(part):
    return {case["name"]: case["status"] for case in part["cases"]}


@pytest.mark.long
def test_a_failure_or_a_crash_costs_one_part_and_the_report_is_written_as_they_end(tmp_path):
    last = part(reading_the_report, tmp_path / "report.json", is_alone=True)
    has_passed, parts = checked(tmp_path, [part(mixed), part(crashing), part(leaving), last])
    assert not has_passed and parts[last.name]["status"] == "passed"
    assert parts[last.name]["cases"][0]["statuses"] == ["failed", "crashed", "crashed", "running"]
    assert list(statuses(parts["mixed"]).values()) == ["failed", "skipped", "passed", "skipped"]
    assert "no_such_library" in parts["mixed"]["cases"][-1]["reason"]
    assert statuses(parts["crashing"]) == {"first": "passed", "second": "unfinished"}
    assert "in crashing" in parts["crashing"]["reason"]


def test_a_hang_ends_with_the_parts_descendants_and_the_whole_has_its_own_limit(tmp_path, monkeypatch):
    """The runner's clock jumps once the part hangs."""
    note, clock = tmp_path / "child", time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 1000 * bool(note.exists() and note.read_text()))
    has_passed, parts = checked(tmp_path, [part(hanging, note, seconds=240), part(mixed)])
    assert not has_passed and [one["status"] for one in parts.values()] == ["timed out", "not run"]
    if psutil.pid_exists(child := int(note.read_text())):
        assert psutil.wait_procs([psutil.Process(child)], 5)[0] or psutil.Process(child).status() == "zombie"


def test_a_part_whose_library_is_missing_or_old_is_skipped_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "installed_version", lambda _: "5.17.0")
    has_passed, parts = checked(tmp_path, [part(crashing, needs=("no_such_library", "transformers"))])
    assert has_passed and parts["crashing"]["status"] == "skipped"
    assert "no_such_library" in parts["crashing"]["reason"] and "5.17.0" in parts["crashing"]["reason"]


def test_without_a_gpu_it_fails_and_measures_no_cpu(tmp_path):
    result = python("-m", "benchmarks.gpu", "--output", tmp_path / "report.json", cwd=ROOT)
    machine, *others = json.loads((tmp_path / "report.json").read_text())["parts"].values()
    assert result.returncode == 1 and "finds no GPU" in result.stdout
    assert machine["status"] == "failed" and {one["status"] for one in others} == {"not run"}


def test_speeds_are_compared_with_the_rivals_at_the_same_work(tmp_path):
    report = Report(tmp_path / "report.json", ["all"], is_rehearsal=False)
    speeds = [("sockeye_like", "base", 6), ("plain_loop", "base", 3), ("plain_loop", "big", 1), ("sockeye", "base", 2)]
    cases = [dict(zip(("program", "work", "tokens_a_second"), one, strict=True), status="passed") for one in speeds]
    report.update("all", cases)
    report.end("all", "passed", None)
    ours = json.loads((tmp_path / "report.json").read_text())["parts"]["all"]["cases"][0]
    assert (ours["times_plain_loop"], ours["times_sockeye"]) == (2, 3)


def cases_of(folder):
    cases = map(json.loads, (folder / CASES_NAME).read_text().splitlines())
    return {case["name"]: case["status"] for case in cases}


@pytest.mark.long
def test_a_planted_loss_of_gradients_is_found_where_it_is(tmp_path, monkeypatch):
    move = WorkingCopies.move_gradients_to_masters

    def forgetting_the_earlier_passes(copies):
        for master in copies._master_of.values():
            master.grad = None
        move(copies)

    monkeypatch.setattr(WorkingCopies, "move_gradients_to_masters", forgetting_the_earlier_passes)
    gradients.check(Bench(tmp_path, is_rehearsal=True), "text")
    cases = cases_of(tmp_path)
    assert cases == {name: "failed" if "O2" in name else "passed" for name in cases} and len(set(cases.values())) == 2


def test_a_planted_fault_in_resuming_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "reseed", lambda *_: None)
    resuming.check(Bench(tmp_path, is_rehearsal=True), "text")
    assert list(cases_of(tmp_path).values()) == ["failed"]


def test_the_text_has_the_lengths_and_the_vocabulary_of_wmt(tmp_path):
    lines = [line.split() for line in Corpus.write(tmp_path / "text", 4000).lines("train.src")]
    assert len({word for line in lines for word in line}) == 32_000
    assert np.mean(list(map(len, lines))) == pytest.approx(28, abs=1) and max(map(len, lines)) == 95

import gzip
import json
import os
import re
import shutil
import sys
from unittest.mock import Mock

import psutil
import pytest

from sockeye_like import score, translate
from sockeye_like.process.torchrun import is_run_by_all_workers
from test.helpers.commands import as_launched
from test.helpers.processes import finish, in_processes, on_one_machine, succeed, torchrun


@pytest.fixture
def source(trained, text_file):
    return text_file("".join((trained.corpus / "train.src").read_text().splitlines(True)[:41]) + "\n")


@pytest.mark.long
@pytest.mark.parametrize(("name", "opener"), [("out", open), ("out.gz", gzip.open)])
def test_a_killed_job_goes_on_with_other_workers_and_gives_the_output_of_one(command, trained, source, name, opener):
    output, flags = source.with_name(name), f"-m {trained.folder} -i {source} --sample --seed 1 --output-type json"
    ended = in_processes(2, as_launched, translate.main, f"{flags} -o {output} --chunk-size 4", 16)
    assert ended.statuses == [1, 9] and "Error: " in ended.consoles[0] and "Traceback" not in ended.consoles[0]
    ended = succeed(3, as_launched, translate.main, f"{flags} -o {output} --batch-size 3 --chunk-size 8")
    assert "line 16" in ended.consoles[0] and not list(source.parent.glob("*.progress"))
    with opener(output, "rt") as file:
        found, expected = (
            [(result["sentence_id"], result["translation"]) for result in map(json.loads, lines)]
            for lines in (file, command(f"translate {flags}").out.splitlines())
        )
    assert found == expected and len(found) == 42


@pytest.mark.long
def test_a_job_that_has_changed_is_refused_but_one_process_starts_again(command, trained, source, tmp_path):
    model, output = shutil.copytree(trained.folder, tmp_path / "model", symlinks=True), tmp_path / "out"
    flags = f"-m {model} -i {source} -o {output} --chunk-size 4"
    in_processes(2, as_launched, translate.main, flags, 8)
    begun = output.read_bytes()

    def refusal(more=""):
        ended = in_processes(2, as_launched, translate.main, f"{flags} {more}")
        assert ended.statuses == [2, 2]
        return ended.consoles[0]

    assert "flags" in refusal("--beam-size 2") and output.read_bytes() == begun
    lines = begun.splitlines(keepends=True)
    for edited in (b"An added word " + begun, b"".join([lines[1], lines[0], *lines[2:]])):
        output.write_bytes(edited)
        assert "edited" in refusal() and output.read_bytes() == edited
    output.write_text("")
    assert "lost" in refusal()
    os.utime(model / "params.best")
    assert "weights" in refusal()
    assert command(f"translate {flags}").status == 0
    assert len(output.read_text().splitlines()) == 42 and not list(tmp_path.glob("*.progress"))


@pytest.mark.long
def test_each_workers_warnings_are_shown_and_its_failures_counted(trained, text_file):
    source = text_file('{"text": "a b"}\n{"text": "c d"}\nnonsense\n{"text": "e f"}\n')
    flags = f"-m {trained.folder} -i {source} -o {source}.out --json-input"
    ended = in_processes(2, as_launched, translate.main, flags)
    assert (
        ended.statuses == [2, 2] and re.search(r"Error: 1\D+4\b", ended.consoles[0]) and "line 3" in ended.consoles[1]
    )
    assert source.with_suffix(".out").read_text() == "B A\nD C\n\nF E\n"
    assert "line 3" in source.with_suffix(".out.log").read_text()


def test_scores_and_their_perplexity(command, trained, tmp_path):
    flags = f"-m {trained.folder} -s {trained.corpus}/val.src -t {trained.corpus}/val.trg"
    ended, alone = succeed(3, as_launched, score.main, f"{flags} -o {tmp_path}/out"), command(f"score {flags}")
    found, expected = (list(map(float, text.split())) for text in ((tmp_path / "out").read_text(), alone.out))
    assert found == pytest.approx(expected, abs=1e-5) and alone.err.splitlines()[-1] in ended.consoles[0]


def test_a_pipe_is_refused(trained, source):
    ended = in_processes(2, as_launched, translate.main, f"-m {trained.folder} -i {source}")
    assert ended.statuses == [2, 2] and "--output" in ended.consoles[0]


def test_torchrun_itself(trained, source):
    words = "-m", trained.folder, "-i", source, "-o", source.with_name("out")
    with torchrun(*on_one_machine(2), "-m", "sockeye_like.translate", *words) as agent:
        status, console = finish(agent)
    assert status == 0 and console.count("Translated 42 lines") == 1, console
    assert len(source.with_name("out").read_text().splitlines()) == 42


@pytest.mark.long
def test_a_wrapper_shares_the_job_out_unless_one_rank_alone_runs_it(trained, source, text_file):
    line = f"{sys.executable} -u -X faulthandler -m sockeye_like.translate -m {trained.folder} -i {source} -o {source}"
    script = text_file(f'set -e\n{line}.shared\nif [ "$RANK" = 1 ]; then {line}.alone; fi\nexit 0\n', "wrapper.sh")
    with torchrun(*on_one_machine(2), "--no-python", "sh", script) as agent:
        status, console = finish(agent)
    assert status == 0 and console.count("Translated 42 lines") == 2, console
    shared, alone = (source.with_suffix(ending).read_text() for ending in (".shared", ".alone"))
    assert shared == alone and len(shared.splitlines()) == 42


@pytest.mark.parametrize(
    ("ancestors", "is_shared"),
    [
        (["python -u -X faulthandler -W ignore -m torch.distributed.run train.py"], True),
        (["sh run.sh", "numactl sh run.sh", "python /opt/bin/torchrun --no-python numactl"], True),
        (["python worker_with_libtorch.py", "python /opt/bin/torchrun worker.py"], False),
        (["sh my_torchrun", "bash"], False),
    ],
)
def test_which_ancestors_make_a_command_torchruns(monkeypatch, ancestors, is_shared):
    processes = [Mock(cmdline=line.split, memory_maps=Mock(return_value=[Mock(path=line)])) for line in ancestors]
    monkeypatch.setattr(psutil.Process, "parents", lambda _: processes)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert is_run_by_all_workers(sys.argv[1:]) == is_shared


def test_a_command_that_a_worker_starts_or_calls_works_alone(command, trained, source, monkeypatch):
    line = f"translate -m {trained.folder} -i {source}"
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["sockeye-like", *line.split()])
    assert len(command(line).out.splitlines()) == 42

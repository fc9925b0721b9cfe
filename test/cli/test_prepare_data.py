import os
import signal

import pytest

from sockeye_like import UserError, prepare_data
from sockeye_like.data.text import preparing
from sockeye_like.data.text.prepared import TextInfo
from sockeye_like.storage import locks
from sockeye_like.train import main
from test.helpers.processes import in_processes, succeed
from test.helpers.runs import assert_same_run, contents, write_corpus

pytestmark = pytest.mark.eager


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def prepare(command, corpus, data):
    def prepare(flags="", target="train.trg"):
        return command(f"prepare_data -s {corpus}/train.src -t {corpus}/{target} -o {data} {flags}")

    return prepare


@pytest.mark.parametrize("flags", ["--max-seq-len 4 --num-words 12", "--subword bpe --subword-vocab-size 30"])
def test_training_on_prepared_data_equals_training_on_the_text(run, prepare, data, flags):
    assert prepare(f"--shared-vocab {flags}").status == 0
    before, plain = contents(data), run.beside("plain")
    plain.train(f"--max-updates 10 {flags}")
    run.train(f"--max-updates 3 --prepared-data {data}")
    run.train(f"--max-updates 10 --prepared-data {data}")
    assert_same_run(run, plain)
    assert contents(data) == before and not (run.folder / "training_state" / "data").exists()


def test_two_workers_train_on_it_and_flags_may_be_repeated(run, prepare, data):
    prepare("--shared-vocab --max-seq-len 4")
    flags = f"--prepared-data {data} --shared-vocab --max-seq-len 4 --source-vocab {data}/vocab.src.0.json"
    succeed(2, main, run.words(f"--max-updates 2 {flags}"))
    assert run.column("updates") == [2]


def test_several_processes_give_the_same_files(prepare, data, monkeypatch):
    monkeypatch.setattr("sockeye_like.data.text.encoding._CHUNK_CHARACTERS", 60)
    monkeypatch.setattr("sockeye_like.data.text.encoding._LINES_AT_ONCE", 3)
    results = []
    for processes in (1, 2):
        assert prepare(f"--subword unigram --max-processes {processes} --no-logfile").status == 0
        results.append({path.name: path.read_bytes() for path in data.glob("[!.]*")})
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("prepared", "trained_with", "message"),
    [
        ("", "", "--weight-tying-type.*--shared-vocab"),
        ("--shared-vocab", "--subword bpe", "--subword .*bpe"),
    ],
)
def test_flags_that_contradict_the_data(run, prepare, data, prepared, trained_with, message):
    prepare(prepared)
    with pytest.raises(UserError, match=message):
        run.train(f"--prepared-data {data} {trained_with}")


def test_a_resume_on_data_that_was_prepared_differently_is_refused(run, prepare, data):
    prepare("--shared-vocab")
    run.train(f"--prepared-data {data} --max-updates 1")
    prepare("--shared-vocab --num-words 5")
    with pytest.raises(UserError, match="prepared vocabularies"):
        run.train(f"--prepared-data {data} --max-updates 2")


def killed_in(owner, name, words):
    setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    prepare_data.main(words)


@pytest.mark.parametrize("moment", [(preparing.SideWriter, "add"), (TextInfo, "write")])
def test_an_interrupted_folder_is_never_taken_for_whole(run, prepare, data, tmp_path, moment):
    prepare("--shared-vocab")
    other = write_corpus(tmp_path / "other", seed=1)
    words = f"-s {other}/train.src -t {other}/train.trg -o {data} --shared-vocab".split()
    assert in_processes(1, killed_in, *moment, words).statuses == [-signal.SIGKILL]
    with pytest.raises(UserError, match="data.json"):
        run.train(f"--prepared-data {data}")
    assert prepare("--shared-vocab").status == 0 and run.train(f"--prepared-data {data} --max-updates 1").updates


def test_the_lock_keeps_writers_and_readers_apart(run, prepare, data):
    prepare("--shared-vocab")
    with locks.writing(data, ""):
        assert prepare().status == 2
        with pytest.raises(UserError, match=f"{data}.*prepare_data"):
            run.train(f"--prepared-data {data}")
    results = []
    run.train(f"--prepared-data {data} --max-updates 1", checkpoint_callback=lambda _: results.append(prepare()))
    assert results[0].status == 2 and str(data) in results[0].err


def test_sockeyes_folder_is_recognised(run, prepare, data):
    data.mkdir()
    (data / "data.version").write_text("7")
    with pytest.raises(UserError, match="(?s)Sockeye.*python -m sockeye_like.prepare_data"):
        run.train(f"--prepared-data {data}")
    assert prepare().status == 2 and os.listdir(data) == ["data.version"]


def test_nothing_is_lost_to_a_wrong_output_or_a_faulty_text(run, prepare, data):
    run.train("--max-updates 1")
    prepare()
    before = contents(run.folder), contents(data)
    for flags in (f"-o {run.folder}", f"--source-vocab {data}/vocab.src.0.json"):
        result = prepare(flags)
        assert result.status == 2 and "--output" in result.err and (contents(run.folder), contents(data)) == before
    result = prepare(target="val.trg")
    assert result.status == 2 and " 52 " in result.err and TextInfo.read(data, "translation")


def test_shard_flags_get_one_line(prepare):
    assert prepare("--min-num-shards 4 --num-samples-per-shard 9").err.count("--min-num-shards") == 1

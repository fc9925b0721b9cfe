"""No command destroys a file: its inputs, a model's files, a recording, or whatever else lies in the way."""

import importlib
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

from docs.flag_reference import COMMANDS as FLAGS
from sockeye_like import load
from sockeye_like.__main__ import COMMANDS
from sockeye_like.config.options import flag
from sockeye_like.demos.speech import write_recordings
from test.helpers import hf_text
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FineTuningRun
from test.helpers.processes import in_processes
from test.helpers.runs import TINY
from test.helpers.sockeye_models import PREPENDING_MODEL
from test.helpers.speech import SpeechRun

TEXT_MODEL = "model/config model/params.best model/params.00001 model/vocab.src.0.json model/metrics"
SPEECH = "speech/params.best speech/checksums.sha256 sung.tsv sung/0.wav"
#: For each command and each of its flags for an output file: a line without that flag, and the files that it reads
FILE_WRITERS = {
    ("translate", "--output"): ("-m model -i src --glossary terms.tsv", f"src terms.tsv {TEXT_MODEL}"),
    ("score", "--output"): ("-m model -s src -t trg", f"src trg {TEXT_MODEL}"),
    ("transcribe", "--output"): ("-m speech -i sung.tsv", SPEECH),
    ("transcribe", "--posteriors"): ("-m speech -i sung.tsv", SPEECH),
    ("evaluate", "--report"): ("-r spoken -i one --source one", "one spoken/0.txt spoken/0.wav"),
    ("average", "--output"): ("model -n 1", "model/config model/params.00001 model/params.00000"),
    ("lexicon", "--output"): ("create -m model -s src -t trg", f"src trg {TEXT_MODEL}"),
    ("vocab", "--output"): ("-i src trg", "src trg"),
    ("rerank", "--output"): ("-r one -hy nbest", "one nbest"),
}
FOLDER_WRITERS = {
    "train": f"-s src -t trg -vs src -vt trg {TINY} --max-updates 1 --execution eager",
    "prepare_data": "-s src -t trg",
    "export": "-m model --format native",
    "demo": "--task lm --max-updates 1",
}
#: quantize changes its model by design, and has tests of its own below.
WITHOUT_OUTPUT = {"serve", "embeddings", "quantize"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("originals")
    shutil.copytree(trained.folder, folder / "model", symlinks=True)
    for side in ("src", "trg"):
        shutil.copy(trained.corpus / f"val.{side}", folder / side)
    write_recordings(folder / "sung.tsv", 2, seed=0)
    manifests = f"--manifest {folder}/sung.tsv --validation-size 0 --validation-manifest {folder}/sung.tsv"
    SpeechRun(folder, folder / "speech").train(f"{manifests} --max-updates 1 --execution eager")
    (folder / "spoken").mkdir()
    for name in ("spoken/0.wav", "unlisted.wav", "without an ending"):
        shutil.copy(folder / "sung/0.wav", folder / name)
    texts = {"spoken/0.txt": "a", "one": "a", "terms.tsv": "h\tH", "flags.yaml": "quiet: false"}
    for name, text in (texts | {"nbest": json.dumps({"translations": ["a"], "scores": [[1]]})}).items():
        (folder / name).write_text(f"{text}\n")
    return folder


@pytest.fixture
def desk(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "desk", symlinks=True))


def snapshot():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def changed_since(before):
    now = snapshot()
    return {name for name, content in before.items() if now.get(name) != content}


def test_the_tables_cover_every_command_and_every_output_flag():
    assert {name for name, _ in FILE_WRITERS} | FOLDER_WRITERS.keys() | WITHOUT_OUTPUT == COMMANDS.keys()
    declared = {
        (command, flag(name))
        for command, flags in FLAGS.items()
        for name, option in flags.options.items()
        if option.kind.is_output
    }
    assert declared == FILE_WRITERS.keys()


@pytest.mark.parametrize(("name", "option"), FILE_WRITERS)
def test_an_output_replaces_the_named_file_and_nothing_that_is_read_or_recorded(command, desk, name, option):
    words, inputs = FILE_WRITERS[name, option]
    line = f"{name} {words} --config flags.yaml {option}"
    for path in ("out", "out.log", "out.progress", "out.partial"):
        Path(path).write_text("the user's\n")
    before = snapshot()
    for path in (*inputs.split(), "flags.yaml", "unlisted.wav", "without an ending"):
        os.symlink(path, "soft")
        os.link(os.path.realpath(path), "hard")
        for spelling in (path, "soft", "hard"):
            result = command(f"{line} '{spelling}'")
            assert result.status == 2 and f"{option} {spelling}" in result.err, (path, spelling, result.err)
        os.unlink("soft")
        os.unlink("hard")
    assert snapshot() == before
    result = command(f"{line} out")
    assert result.status == 0 and changed_since(before) == {"out"}, result.err


@pytest.mark.parametrize("name", FOLDER_WRITERS)
def test_a_command_that_fills_a_folder_leaves_the_users_files_there(command, desk, name):
    line = f"{name} {FOLDER_WRITERS[name]} -o out"
    assert command(line).status == 0
    for (
        path
    ) in "params.2024 params.00001.keep .notes.partial pretrained/model.safetensors vocab.src.0.old.json".split():
        Path("out", path).parent.mkdir(exist_ok=True)
        Path("out", path).write_text("the user's")
    Path("out/held_out.target.corrected").write_text("the user's")
    before = {path: content for path, content in snapshot().items() if content == b"the user's" or "out/" not in path}
    again = command(line + " --overwrite-output" * (name == "train"))
    assert again.status == (2 if name == "export" else 0) and not changed_since(before), again.err


@pytest.mark.parametrize("name", ["train", "prepare_data"])
def test_a_log_in_a_folder_is_not_appended_to_an_input(command, desk, name):
    os.mkdir("out")
    os.symlink("../src", "out/log")
    before = snapshot()
    assert command(f"{name} {FOLDER_WRITERS[name]} -o out").status == 2 and snapshot() == before


def test_a_log_beside_an_output_is_written_only_to_a_file_of_ours(command, desk):
    shutil.copy("src", "chat.log")
    before = snapshot()
    assert command("translate -m model -i chat.log -o chat").status == 0 and not changed_since(before)
    for _ in range(2):
        command("translate -m model -i src -o new")
    assert Path("new.log").read_text().count("Translated 20 lines") == 2
    before = snapshot()
    assert command("translate -m model -i new.log -o new").status == 0 and changed_since(before) == {"new"}


def test_results_may_be_kept_in_the_model_folder(command, desk):
    for line in ("translate -m model -i src -o model/test.out", "average model -n 1 -o model/params.best"):
        assert [command(line).status for _ in range(2)] == [0, 0]


def test_a_model_is_protected_where_only_the_output_leads_to_it(command, desk):
    shutil.copy("model/params.00000", "model/params.base")
    assert command("average model/params.00001 -o model/params.base").status == 2
    published = hf_text.build(hf_text.FAMILIES["t5"], Path("snapshot"))
    before = snapshot()
    for path in published.iterdir():
        assert command(f"vocab -i src -o {path}").status == 2, path
    assert snapshot() == before


def test_standard_output_is_not_appended_to_the_input(desk):
    before = snapshot()
    assert os.system(f"{sys.executable} -m sockeye_like.translate -m model < src >> src 2> /dev/null") >> 8 == 2
    assert snapshot() == before


def test_subtitles_replace_only_a_file_that_was_named(command, desk):
    line = "transcribe -m speech sung --output-type srt --posteriors kept -o"
    for path in ("sung/1.srt", "kept"):
        Path(path).write_text("made by hand")
    before = snapshot()
    result = command(f"{line} sung")
    assert result.status == 2 and "sung/1.srt" in result.err and snapshot() == before
    assert command("transcribe -m speech sung/1.wav --output-type srt -o sung/1.srt").status == 0
    assert changed_since(before) == {"sung/1.srt"}


def test_preparing_again_keeps_held_out_text_that_was_corrected(command, desk):
    line = "prepare_data -s src -t trg --validation-size 2 -o data"
    assert [command(line).status for _ in range(2)] == [0, 0]
    for name in ("held_out.target", "held_out.target.2", "subword.model"):
        original = (path := Path("data", name)).exists() and path.read_bytes()
        path.write_text("corrected\n")
        before = snapshot()
        assert command(line).status == 2 and snapshot() == before
        path.write_bytes(original) if original else path.unlink()


def test_the_demo_replaces_no_file_of_the_users(command, desk):
    Path("numbers.train.de").write_text("the user's")
    before = snapshot()
    assert command("demo -o . --max-updates 1").status == 2 and snapshot() == before


def killed_at_rename(number, name, words):
    """Runs the command, and dies as if by SIGKILL just before its rename of that number."""
    calls, replace = iter(range(number)), os.replace
    os.replace = lambda *paths: os._exit(9) if next(calls, None) is None else replace(*paths)
    importlib.import_module(f"sockeye_like.{name}").main(words.split())


@pytest.mark.parametrize("renames", range(4))
def test_a_killed_quantize_goes_on(command, tmp_path, renames):
    folder, unbroken = (shutil.copytree(PREPENDING_MODEL, tmp_path / name) for name in ("killed", "unbroken"))
    assert in_processes(1, killed_at_rename, renames, "quantize", f"-m {folder}").statuses == [9]
    assert [command(f"quantize -m {path}").status for path in (folder, unbroken)] == [0, 0]
    found, expected = ({path.name: path.read_bytes() for path in place.iterdir()} for place in (folder, unbroken))
    assert found == expected


def test_a_killed_export_is_tidied_up(command, trained, tmp_path):
    words = f"-m {trained.folder} -o {tmp_path}/out --format native"
    assert in_processes(1, killed_at_rename, 0, "export", words).statuses == [9] and not (tmp_path / "out").exists()
    assert command(f"export {words}").status == 0 and os.listdir(tmp_path) == ["out"]
    assert load(tmp_path / "out").translate(["a b"]) == ["B A"]


@pytest.mark.parametrize("kind", ["transformers", "ctranslate2", "native"])
def test_an_export_has_the_umasks_modes_and_no_local_path(command, tuned, tmp_path, kind):
    umask = os.umask(0o027)
    try:
        assert command(f"export -m {tuned} -o {tmp_path}/out --format {kind}").status == 0
    finally:
        os.umask(umask)
    for path in (tmp_path / "out", *(tmp_path / "out").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640), path
        assert path.is_dir() or os.fsencode(tmp_path.parent) not in path.read_bytes(), path
    assert load(tmp_path / "out").translate(["A dog."], max_output_length=3)


@pytest.fixture(scope="module", params=["t5", "marian"])
def tuned(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("tuned")
    parent, run = (
        hf_text.build(hf_text.FAMILIES[request.param], folder / "parent"),
        FineTuningRun(hf_text.write_corpus(folder), folder / "model"),
    )
    run.train(f"--finetune {parent} {ENGLISH_TO_GERMAN} --max-updates 1 --execution eager")
    return run.folder

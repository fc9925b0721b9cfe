"""Sockeye's tutorials, and its smaller commands beside what it gave itself."""

import contextlib
import errno
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.sockeye_tutorials import OUTDATED, TUTORIALS, shrunk, write_inputs
from sockeye_like import load
from test.helpers import FIXTURES
from test.helpers.processes import finish, on_one_machine, python, torchrun

MODEL, SOCKEYE = FIXTURES / "sockeye_prepending_model", json.loads((FIXTURES / "sockeye_prepending.json").read_text())


@pytest.fixture
def typed(monkeypatch, text_file):
    """Puts text on standard input."""
    with contextlib.ExitStack() as files:
        yield lambda text: monkeypatch.setattr(sys, "stdin", files.enter_context(text_file(text, "typed").open()))


@pytest.mark.long
@pytest.mark.parametrize("title", TUTORIALS)
def test_a_tutorial(title, command, typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    for line in TUTORIALS[title]:
        if "--dist" in line:
            script = Path(sys.executable).with_name("sockeye-like")
            with torchrun("--no_python", *on_one_machine(2), script, *shrunk(line)) as agent:
                status, console = finish(agent)
            assert status == 0 and "DDP" in console, console
            continue
        typed("twenty one\n")
        result = command(shlex.join(shrunk(line)))
        assert result.status == 0, (line, result.err)
        assert bool(re.search("--max-seq-len.*95:95", result.err)) == ("--max-seq-len 60" in line)
    assert re.search(r"--device-id\b", command(OUTDATED).error)


def test_hyphens_and_commands_that_are_refused():
    assert "usage: sockeye-like prepare_data" in python("-m", "sockeye_like", "prepare-data", "--help").stdout
    for words in (
        ["sockeye_like.knn"],
        ["sockeye_like", "generate-decoder-states"],
        ["sockeye_like.convert_deepspeed"],
    ):
        result = python("-m", *words, "-m", "model")
        assert result.returncode == 2 and "not supported" in result.stderr


@pytest.mark.parametrize("flags", ["", "--max-processes 2"])
def test_vocab_gives_what_train_builds(command, run, flags, tmp_path):
    limits = "--num-words 12 --word-min-count 2"
    run.train(f"--max-updates 1 {limits}")
    line = f"vocab -i {run.corpus}/train.src {run.corpus}/train.trg -o {tmp_path}/vocab.json {limits} {flags}"
    assert command(line).status == 0 and "16 entries" in (tmp_path / "vocab.json.log").read_text()
    assert (tmp_path / "vocab.json").read_bytes() == (run.folder / "vocab.src.0.json").read_bytes()
    assert "--num-words" in command(f"{line} --num-words 3:4").error
    assert "--output" in command(f"vocab -i {tmp_path}/vocab.json -o {tmp_path}/vocab.json").error


def test_an_output_may_not_replace_the_file_on_standard_input(command, typed, tmp_path):
    typed("a b\n")
    assert "--output" in command(f"translate -m {MODEL} -o {tmp_path}/typed").error
    assert (tmp_path / "typed").read_text() == "a b\n"


def test_a_model_that_may_not_be_read_gives_no_traceback(command, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr(Path, "read_bytes", refuse)
    result = command(f"translate -m {MODEL}")
    assert f"{MODEL}/config" in result.error and "Permission denied" in result.error


def test_embeddings(command, typed):
    typed("a B x\n\n")
    assert command(f"embeddings -m {MODEL} -s target -n -k 2 -g 0.5").lines == SOCKEYE["embeddings"]


@pytest.mark.parametrize("metric", SOCKEYE["reranked"])
def test_rerank_scores_as_sockeye_does_but_subtracts_the_cost(command, text_file, metric):
    files = f"-r {text_file(chr(10).join(SOCKEYE['targets'][:2]), 'r')} -hy {text_file(chr(10).join(SOCKEYE['nbest']))}"
    lines = command(f"rerank {files} -m {metric} --return-score").lines
    for line, theirs, given in zip(lines, SOCKEYE["reranked"][metric], SOCKEYE["nbest"], strict=True):
        found, wanted, costs = (
            dict(zip(nbest["translations"], nbest["scores"], strict=True))
            for nbest in map(json.loads, (line, theirs, given))
        )
        if metric in ("isometric-ratio", "isometric-diff"):
            wanted = {text: score - costs[text][0] for text, score in wanted.items()}
        assert found == pytest.approx(wanted)
        assert list(found.values()) == sorted(found.values(), reverse=metric != "isometric-lc")
    best = [json.loads(line)["translations"][0] for line in lines]
    assert command(f"rerank {files} -m {metric} --output-best").lines == best


def test_reranking_blanks_and_faulty_lists(command, text_file):
    def rerank(line, flags=""):
        return command(f"rerank -r {text_file('x', 'r')} -hy {text_file(line)} {flags}")

    with_a_list = '{"translations": ["a", "x"], "constraints": ["c", "d"]}'
    assert json.loads(rerank(with_a_list).out) == {"translations": ["x", "a"], "constraints": ["c", "d"]}
    blank_is_best = '{"translations": ["", "a"]}'
    assert rerank(blank_is_best, "--output-best").lines == [""]
    assert rerank(f"\n{blank_is_best}\n \n\n", "--output-best").lines == [""]
    assert "line 3" in rerank("\n\nplain text").error
    assert rerank(blank_is_best, "--output-best --output-best-non-blank").lines == ["a"]
    assert rerank(blank_is_best, "--output-best --output-reference-instead-of-blank").lines == ["x"]
    for line, flags, message in (
        ("plain text", "", "line 1"),
        ('{"translation": "a"}', "", '"translations"'),
        ('{"translations": ["a", "b"], "scores": [1]}', "", "scores"),
        (blank_is_best, "-m isometric-lc", "--json-input"),
        (f"{blank_is_best}\n{blank_is_best}", "", "after 1 "),
    ):
        assert message in rerank(line, flags).error


def test_blank_references_count_unless_they_are_left_over_at_the_end(command, text_file):
    def rerank(references):
        lists = text_file('{"translations": ["a", "b", "c"]}\n' * 2)
        return command(f"rerank -r {text_file(references, 'r')} -hy {lists} --output-best")

    assert rerank("a\nb\n\n \n").lines == ["a", "b"] and rerank("\nb\n").lines == ["a", "b"]
    assert "after 2 " in rerank("a\n\nb\n").error


@pytest.mark.parametrize("whose", ["ours", "Sockeye's"])
def test_quantize(command, trained, tmp_path, whose):
    folder = shutil.copytree(trained.folder if whose == "ours" else MODEL, tmp_path / "copy", symlinks=True)
    before, weights = load(folder).score(["a b"], ["B A"]), (folder / "params.best").read_bytes()
    assert command(f"quantize -m {folder}").status == 0
    stored = torch.load(folder / "params.best", weights_only=True)
    assert {tensor.dtype for tensor in stored.values()} == {torch.float16}
    assert load(folder).score(["a b"], ["B A"]) == pytest.approx(before, abs=0.01)
    assert (folder / "params.best.float32").read_bytes() == weights
    assert whose != "ours" or (folder / "params.00004").read_bytes() == (trained.folder / "params.00004").read_bytes()
    assert (
        ("\ndtype: float16" in (folder / "config").read_text())
        == (folder / "config.float32").exists()
        == (whose != "ours")
    )
    assert command(f"quantize -m {folder}").status == 0 and not (folder / "params.best.float16").exists()
    assert command(f"quantize -m {folder} --dtype float32").status == 0
    assert ".float32" in command(f"quantize -m {folder}").error


def test_weights_that_would_overflow_are_not_quantized(command, trained, tmp_path):
    folder, weights = shutil.copytree(trained.folder, tmp_path / "copy"), trained.weights()
    weights["output.bias"][0] = 1e5
    torch.save(weights, folder / "params.best")
    assert "output.bias" in command(f"quantize -m {folder}").error
    assert not list(folder.glob("*.float32"))

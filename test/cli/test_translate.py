import bz2
import gzip
import json
import lzma
import math
import os
import re
import select
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from sockeye_like import load
from sockeye_like.inference.text import batch_sizes
from sockeye_like.inference.text.torch_engine import TorchEngine
from test.helpers.processes import TIMEOUT

MIXED = ["a b c", "", "h", "g g f e d", "b a", "x y z", *(" ".join("abcdefgh"[: n % 7 + 1]) for n in range(14))]


@pytest.fixture
def translate(command, trained, text_file):
    def translate(lines, flags=""):
        content = lines if isinstance(lines, str | bytes) else "".join(f"{line}\n" for line in lines)
        model = "" if "-m " in flags else f"-m {trained.folder}"
        return command(f"translate {model} -i {text_file(content)} {flags}")

    return translate


@pytest.fixture
def as_json(translate):
    def as_json(requests, flags=""):
        result = translate(map(json.dumps, requests), f"--json-input --output-type json {flags}")
        return [json.loads(line) for line in result.lines]

    return as_json


@pytest.fixture
def biased(trained, tmp_path):
    """A copy of the model that is bent on certain tokens."""

    def biased(biases):
        folder = shutil.copytree(trained.folder, tmp_path / "biased")
        weights, ids = trained.weights(), json.loads((folder / "vocab.trg.0.json").read_text())
        for token, bias in biases.items():
            weights["output.bias"][ids[token]] = bias
        torch.save(weights, folder / "params.best")
        return folder

    return biased


@pytest.mark.parametrize(
    "flags", ["", "--greedy", "-b 1", "--beam-search-stop first", "--dtype int8", "--dtype bfloat16"]
)
def test_one_line_out_for_each_line_in(translate, flags):
    assert translate("a b c\n\n \nd e\n", flags).lines == ["B C A", "", "", "E D"]


def test_input_as_people_save_it(translate, command, trained, text_file):
    expected = ["B C A", "E D"]
    assert translate("\ufeffa  b\tc\r\nd\u00a0e").lines == expected
    assert translate("a b c\r\nd e\r\n".encode("utf-16"), "--encoding utf-16").lines == expected
    packed = text_file(gzip.compress(b"a b c\nd e\n"), "in put.gz")
    assert command(f"translate -m {trained.folder} -i '{packed}'").lines == expected


@pytest.mark.parametrize("flags", ["", "--greedy", "--sample --seed 3 --temperature 2 -b 2", "--max-output-length 3"])
def test_the_batch_changes_nothing(translate, flags):
    alone = translate(MIXED, f"{flags} --batch-size 1").lines
    assert len(alone) == len(MIXED)
    assert translate(MIXED, f"{flags} --batch-size 3 --chunk-size 7").lines == alone
    assert translate(MIXED, flags).lines == alone
    assert "--sample" in flags or translate(MIXED[::-1], f"{flags} --batch-size 3").lines[::-1] == alone


def test_by_default_a_batch_is_as_large_as_the_memory_allows(translate, monkeypatch):
    sizes, search = [], TorchEngine.search
    monkeypatch.setattr(TorchEngine, "search", lambda *given: sizes.append(len(given[1])) or search(*given))
    monkeypatch.setattr(batch_sizes, "_NEGLIGIBLE_BYTES", 0)
    found = []
    for free, flags in ((2**40, ""), (2**21, ""), (0, ""), (0, "--batch-size 5"), (2**40, "--output-type benchmark")):
        monkeypatch.setattr(batch_sizes, "available_memory", lambda free=free: free)
        sizes.clear()
        assert len(translate(["a b c"] * 70, flags).lines) == 70 == sum(sizes)
        found.append(max(sizes))
    assert found[0] == 64 > found[1] > 1 and found[2:] == [1, 5, 1]


def test_sampling_varies_with_the_seed_and_the_line(translate):
    flags = "--sample -b 1 --temperature 3"
    first, second = (translate(["a b c d"] * 8, f"{flags} --seed {seed}").lines for seed in (1, 2))
    assert first != second and len(set(first)) > 1
    assert translate(["a b c d"] * 8, flags).lines != translate(["a b c d"] * 8, flags).lines
    assert translate(["a b c d"], "--sample 1").lines == translate(["a b c d"], f"{flags} --top-p 0.01").lines


@pytest.mark.parametrize(
    "penalties", ["", "--length-penalty-alpha 0.6 --length-penalty-beta 5 --brevity-penalty-type constant"]
)
@pytest.mark.parametrize("limit", ["", "--max-output-length 2"])
def test_scoring_the_searchs_own_output_gives_its_score(translate, command, trained, text_file, penalties, limit):
    found = [
        line.split("\t") for line in translate(MIXED, f"--output-type translation_with_score {penalties} {limit}").lines
    ]
    files = f"-s {text_file(chr(10).join(MIXED), 's')} -t {text_file(chr(10).join(text for _, text in found), 't')}"
    scores = command(f"score -m {trained.folder} {files} {penalties}").lines
    assert list(map(float, scores)) == pytest.approx([float(score) for score, _ in found], abs=1e-4)


def test_a_long_line_is_translated_in_pieces_with_a_warning(translate):
    result = translate(["a b", "a b c " * 10, "d e"], "--max-input-length 3 --batch-size 4")
    assert result.lines == ["B A", " ".join(["B C A"] * 10), "E D"] and re.search(r"Line 2\D+30\b", result.err)
    result = translate(["a b", "a " * 950])
    assert len(result.lines) == 2 and re.search(r"Line 2\D+950\D+95\D+10\b", result.err)


def test_control_symbols_are_never_emitted_and_unknown_words_are_optional(command, biased, text_file):
    folder = biased({"<pad>": 50, "<s>": 50, "<pad23>": 50, "<unk>": 40, "</s>": -20})
    line = f"translate -m {folder} -i {text_file('a </s> <pad> b')} --max-output-length 4"
    assert command(f"{line} --prevent-unk false").lines == ["<unk> <unk> <unk> <unk>"]
    assert command(f"{line} --strip-unknown-words").lines == [""]
    for flags in ("", "--sample", "--prevent-unk --strip-unknown-words"):
        assert re.fullmatch("([A-Ha-h] ?){4}", *command(f"{line} {flags}").lines)


def test_output_types(translate):
    def output(output_type):
        return translate(["a\tb"], f"--output-type {output_type}").lines[0]

    assert re.fullmatch(r"0\.\d{6}", output("score")) and output("translation_with_score") == f"{output('score')}\tB A"
    assert output("translation_with_factors") == "B A"
    assert re.fullmatch(
        r"input=a b\toutput=B A\tinput_tokens=2\toutput_tokens=2\ttranslation_time=[.\d]+", output("benchmark")
    )
    score = pytest.approx(float(output("score")), abs=1e-6)
    assert json.loads(output("json")) == {"sentence_id": 1, "translation": "B A", "score": score}


def test_nbest_lists(translate):
    (result,) = map(json.loads, translate(["a b c"], "--nbest-size 4").lines)
    assert result["translations"][0] == result["translation"] == "B C A" and len(set(result["translations"])) == 4
    assert result["scores"] == sorted(result["scores"]) and result["scores"][0] == [result["score"]]


def test_json_input_and_prefixes(as_json):
    results = as_json(
        [
            {"text": "a b c", "id": ["mine"]},
            {"text": "b c", "source_prefix": "a"},
            {"text": "a b c", "target_prefix": "H novel"},
            {"text": "a b c", "target_prefix": "B", "keep_target_prefix": False},
            {"text": "a b c a b c", "target_prefix": "H"},
            {"text": "a b c a b c", "target_prefix": "H", "use_target_prefix_all_chunks": False},
        ],
        "--batch-size 8 --max-input-length 3",
    )
    plain, headed, forced, dropped, everywhere, once = (result["translation"] for result in results)
    assert plain == headed == "B C A" and results[0]["id"] == ["mine"]
    assert (
        forced.startswith("H novel")
        and dropped == "C A"
        and results[3]["score"] == pytest.approx(results[0]["score"], abs=1e-5)
    )
    assert once.startswith("H") and once.endswith("B C A") and everywhere == " ".join([once.removesuffix(" B C A")] * 2)


def test_faulty_json_lines_keep_their_places(translate):
    faulty = ["{oops", "[1]", '{"text": 5}', '{"text": "a", "factors": ["x"]}', r'{"text": "\ud800"}', "[" * 9999]
    result = translate([*faulty, "", '{"text": "a b"}'], "--json-input")
    assert result.status == 2 and result.out == "\n" * 7 + "B A\n"
    assert re.search('line 4: .*"factors"', result.err) and re.search(r"6\D+8\b", result.error)


def test_checkpoints_and_ensembles(translate, trained):
    def score(flags):
        return float(translate(["a b"], f"--output-type score --length-penalty-alpha 0 {flags}").lines[0])

    twice = f"-m {trained.folder} {trained.folder}"
    assert score("-c 2") != score("-c 4") and score(f"{twice} -c 2 2") == pytest.approx(score("-c 2"), abs=1e-5)
    assert score(f"{twice} -c 2 4") != score(f"{twice} -c 2 4 --ensemble-mode log_linear")


def test_refusals(translate, trained, run, tmp_path):
    run.train("--max-updates 1 --num-words 3")
    for flags, named in {
        f"-m {tmp_path}": str(tmp_path),
        "-c 9": "params.00000, params.00001",
        "-c 1 2": "--checkpoints",
        f"-m {trained.folder} {run.folder}": str(run.folder),
        f"-o {tmp_path}/input": f"--output {tmp_path}/input",
        f"-o {tmp_path}/no/such": f"{tmp_path}/no/such",
        "--nbest-size 6": "--beam-size",
        "--top-p 0.5": "--sample",
        "--restrict-lexicon no.lex": "no.lex",
    }.items():
        result = translate(["a"], flags)
        assert result.out == "" and named in result.error


def test_an_output_file_is_written_only_once_the_input_is_known_to_be_readable(translate, tmp_path):
    assert translate(["a b"], f"-o {tmp_path}/out").lines == []
    assert "line 2" in translate(b"a\ncaf\xe9\n", f"-o {tmp_path}/out").err
    assert (tmp_path / "out").read_text() == "B A\n" and "Translated 1 line " in (tmp_path / "out.log").read_text()


@pytest.mark.parametrize("flags", [["--batch-size", "1"], []])
def test_a_pipe_that_stays_open_is_answered_at_once_and_a_closed_one_ends_it_quietly(trained, flags):
    command = [sys.executable, "-m", "sockeye_like.translate", "-m", trained.folder, *flags]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}, **pipes) as child:
        for line, expected in ((b"\xef\xbb\xbfa b\n", b"B A\n"), (b"c d\n", b"D C\n")):
            child.stdin.write(line)
            assert select.select([child.stdout], [], [], TIMEOUT)[0] and child.stdout.readline() == expected
        child.stdout.close()
        child.stdin.write(b"a b\n")
        assert (child.wait(TIMEOUT), child.stderr.read()) == (141, b"")


def test_raw_text_in_and_out_from_a_moved_folder(run, tmp_path, command, text_file):
    for name in ("train", "val"):
        text_file("Good day, world!\nThank you.\n" * 8, f"{name}.src")
        text_file("Guten Tag, schöne Welt!\nDanke sehr.\n" * 8, f"{name}.trg")
    raw = type(run)(tmp_path, run.folder)
    raw.train("--subword unigram --max-updates 150 --checkpoint-interval 150 --decode-and-evaluate 9")
    assert raw.column("bleu-val") == [pytest.approx(100)] and "tok:13a" in raw.log
    given = raw.beside("given")
    given.train(f"--subword-model {raw.folder}/subword.model --max-updates 1")
    assert (given.folder / "vocab.trg.0.json").read_text() == (raw.folder / "vocab.trg.0.json").read_text()
    shutil.rmtree(raw.folder / "training_state")
    moved = raw.folder.rename(tmp_path / "moved")
    assert load(moved).translate(["Good day, world!", ""]) == ["Guten Tag, schöne Welt!", ""]
    assert command(f"export -m {moved} -o {tmp_path}/exported").status == 0
    assert (tmp_path / "exported" / "subword.model").read_bytes() == (moved / "subword.model").read_bytes()


@pytest.mark.parametrize("packer", [gzip, bz2, lzma], ids=lambda packer: packer.__name__)
def test_an_output_is_compressed_as_its_name_says(command, trained, text_file, tmp_path, packer):
    output = tmp_path / f"out.{ {gzip: 'gz', bz2: 'bz2', lzma: 'xz'}[packer] }"
    assert (
        command(f"translate -m {trained.folder} -i {text_file(b'a b' + bytes([10]) + b'c d')} -o {output}").status == 0
    )
    assert packer.decompress(output.read_bytes()) == b"B A\nD C\n"


def test_numbers_that_are_not_finite_are_repeated_as_valid_json(command, trained, text_file):
    source = text_file('{"text": "a b", "weights": [1e999, NaN, -Infinity, 0.5]}')
    (line,) = command(f"translate -m {trained.folder} -i {source} --json-input --output-type json").lines
    assert json.loads(line, parse_constant=pytest.fail)["weights"] == ["1e999", "NaN", "-Infinity", 0.5]


def test_clamping_keeps_a_model_finite_that_overflows_in_float16(trained, command, text_file, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "model")
    weights = trained.weights("params.best")
    weights["encoder.layers.0.feed_forward.contract.bias"][0] = 65000
    weights["encoder.layers.0.feed_forward.contract.weight"][0] = 1000
    torch.save(weights, folder / "params.best")
    line = f"translate -m {folder} -i {text_file('a b c')} --dtype float16 --output-type score"
    plain, clamped = (float(command(f"{line} {more}").lines[0]) for more in ("", "--clamp-to-dtype"))
    assert not math.isfinite(plain) and math.isfinite(clamped)


@pytest.mark.parametrize("cores", [2, 3, 16])
def test_a_few_lines_are_shared_among_the_cores_by_their_work(cores, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    engine, positions = SimpleNamespace(device=torch.device("cpu"), weight_bytes=1), list(range(60, 20, -1))
    batches = [positions[part] for part in batch_sizes.batches_of(positions, None, engine, 5, 100)]
    assert [length for batch in batches for length in batch] == positions and len(batches) == min(cores, 5)
    assert len(batches[0]) < len(positions) / len(batches)

import fcntl
import os
import pty
import re
import shlex
import struct
import subprocess
import sys
import termios

import pytest

from sockeye_like import UserError
from sockeye_like.__main__ import COMMANDS
from sockeye_like.config.command_line import Flags
from sockeye_like.config.options import flag
from sockeye_like.core.extras import import_extra
from sockeye_like.demos.translation import english, german
from sockeye_like.process.lifecycle import environment
from sockeye_like.tasks.table import train_settings
from test.helpers import ROOT
from test.helpers.processes import TIMEOUT, python


def flags_in(text):
    return set(re.findall(r"--[\w-]+", text))


def suggested(report, command, more):
    """The output of the command that a demo tells the user to try."""
    result = command(f"{re.search(r'Try: .* -m sockeye_like[.](.*)', report)[1]} {more}")
    assert result.status == 0, result.err
    return result.out


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--no-such-flag", 2)])
def test_help_and_flag_errors_need_no_heavy_import(name, flag, status):
    result = python("-X", "importtime", "-m", "sockeye_like", name, flag)
    assert result.returncode == status and "Traceback" not in result.stderr
    assert not re.search(r"\| +(torch|numpy|sacrebleu)\b", result.stderr)
    assert flag in result.stderr if status else f"usage: sockeye-like {name}" in result.stdout


@pytest.mark.parametrize("export", ["native", "ctranslate2"])
def test_translating_leaves_out_the_import_of_torchs_compiler(export):
    pytest.importorskip("ctranslate2")
    folder = ROOT / "test/fixtures/exports"
    result = python("-X", "importtime", "-m", "sockeye_like.translate", "-m", folder / export, "-i", folder / "input")
    assert result.returncode == 0 and result.stdout and not re.search(r"\| +torch._dynamo\b", result.stderr)


def test_the_help_of_train_is_short_and_shows_more_on_request(command):
    def flags(words):
        return set(re.findall(r"^  (--[\w-]+)", command(f"train {words}").out, re.MULTILINE)) - {"--config"}

    every = set(map(flag, Flags(train_settings()).options))
    assert flags("--help all") == every
    assert {"--source", "--manifest", "--finetune", "--output", "--dry-run"} < flags("--help") < every
    assert len(flags("-h")) <= 35
    assert {"--lora-rank", "--lora-dropout"} <= flags("--help LoRA") and "--source" not in flags("--help LoRA")
    assert "--learning-rate-warmup" in flags("--help learning-rate")
    assert "zebra" in command("train --help zebra").error


def test_a_faulty_file_gives_status_2_and_no_traceback(command, run, text_file):
    damaged = text_file(b"a\ncaf\xe9\n")
    result = command(f"train {' '.join(run.words(f'-s {damaged}'))}")
    assert f"{damaged}, line 2" in result.error


def test_a_terminal_gets_a_progress_bar_with_rate_and_time_left(run):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    command = [sys.executable, "-m", "sockeye_like.train", *run.words("--max-updates 60 --checkpoint-interval 99")]
    with subprocess.Popen(command, stderr=terminal) as child:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as stream:
            while b"has ended" not in shown:
                shown += stream.read(4096)
            assert child.wait(TIMEOUT) == 0
    assert re.search(rb"60/60 \[[\d:]+<[\d:]+, +[\d.]+(update/s|s/update), loss [\d.]+, [\d,]+ tokens/s\]", shown)
    assert b"Update 50" not in shown and "Update 50" in run.log


@pytest.mark.draws
def test_the_demo(command, tmp_path):
    report = "\n".join(command(f"demo -o {tmp_path} --max-updates 5").lines)
    assert "of 200 exactly right" in report and os.path.exists(re.search(r"Plot: +(.*)", report)[1])
    assert suggested(report, command, "--help").startswith("usage: sockeye-like translate")


@pytest.mark.parametrize(
    ("number", "in_english", "in_german"),
    [
        (1, "one", "eins"),
        (21, "twenty one", "ein und zwanzig"),
        (1_011, "one thousand and eleven", "ein tausend elf"),
        (101_301, "one hundred and one thousand three hundred and one", "ein hundert ein tausend drei hundert eins"),
    ],
)
def test_number_words(number, in_english, in_german):
    assert (english(number), german(number)) == (in_english, in_german)


def test_typechecked_files_lists_every_source_file():
    sources = sorted(str(path.relative_to(ROOT)) for path in (ROOT / "sockeye_like").rglob("*.py"))
    assert (ROOT / "typechecked-files").read_text().split() == sources


def test_the_language_model_demo(command, tmp_path):
    report = "\n".join(command(f"demo --task lm -o {tmp_path} --max-updates 60").lines)
    right, total = map(int, re.search(r"Score: (\d+) of (\d+) are likelier", report).groups())
    assert right > 0.8 * total


def test_the_speech_demo(command, tmp_path):
    report = "\n".join(command(f"demo --task speech -o {tmp_path} --max-updates 5").lines)
    assert "word errors on 100 recordings" in report and os.path.exists(report.split()[-1])
    assert suggested(report, command, "").endswith("\n")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("translate --lm-weight 1", "--lm --lm-weight"),
        ("translate --greedy --beam-size 2", "--greedy"),
        ("translate --greedy --sample", "--greedy --sample"),
        ("translate --protect false --protect-pattern x", "--protect-pattern --protect"),
        ("translate --source-lang en fr --target-lang de", "--source-lang"),
        ("translate --source-lang en --target-lang de --prompt {source}", "--prompt"),
        ("transcribe --align --streaming -", "--align"),
        ("export -o out --format native --dtype int8", "--dtype --format"),
    ],
)
def test_decoding_flags_that_do_not_fit(command, trained, line, named):
    assert set(named.split()) <= flags_in(command(f"{line} -m {trained.folder}").error)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--encoder rnn --lhuc encoder", "--lhuc"),
        ("--transformer-positional-embedding-type rotary --transformer-attention-heads 16", "rotary"),
        ("--learning-rate-scheduler-type none --min-learning-rate 0.001", "--min-learning-rate"),
        ("--min-learning-rate 1", "--initial-learning-rate"),
        ("--learning-rate-scheduler-type noam", "--learning-rate-warmup"),
        ("--validation-size 2", "--validation-size"),
        ("--columns a b", "--corpus"),
    ],
)
def test_training_flags_that_do_not_fit(command, run, flags, named):
    result = command(f"train {shlex.join(run.words(flags))}")
    assert named in result.error.lower() and not run.folder.exists()


def test_an_extra_that_is_broken_is_not_just_called_missing(text_file, monkeypatch):
    monkeypatch.syspath_prepend(text_file("raise ImportError('built for another NumPy')", "broken.py").parent)
    with pytest.raises(UserError, match="built for another NumPy"):
        import_extra("broken", "speech", "Speech")


def test_a_value_of_env_may_hold_commas():
    with environment("CUDA_VISIBLE_DEVICES=0,1,SOME_CONF=a:1,b:2,EMPTY="):
        assert [os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "SOME_CONF", "EMPTY")] == ["0,1", "a:1,b:2", ""]


def test_evaluate_reads_our_output_beside_a_reference_in_another_encoding(command, text_file):
    line = "Un homme vêtu de bleu à côté d’une fenêtre .\n"
    reference, output = text_file(line.encode("cp1252"), "reference"), text_file(line, "output")
    assert float(command(f"evaluate -r {reference} -i {output} --encoding cp1252 --metrics bleu").out.split()[0]) == 100

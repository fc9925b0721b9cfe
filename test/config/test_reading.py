import argparse
import json
import re
from pathlib import Path
from unittest import mock

import pytest

from docs.flag_reference import COMMANDS
from sockeye_like import Metric, UserError
from sockeye_like.compat.flags import spelled_out
from sockeye_like.config.options import flag, flat_values, options_of
from sockeye_like.config.reading import read_settings
from sockeye_like.config.secrets import masked_words
from sockeye_like.inference.options import TranscribeSettings
from sockeye_like.tasks.arguments import read_train_settings
from sockeye_like.tasks.table import train_settings
from test.helpers import FIXTURES

SOCKEYE = json.loads((FIXTURES / "sockeye_flags.json").read_text())


@pytest.fixture
def read(run):
    return lambda flags="": read_train_settings(run.words(flags))


@pytest.mark.parametrize("command", SOCKEYE)
def test_each_of_sockeyes_flags_keeps_its_names_and_default_or_is_refused_by_name(command):
    declared = COMMANDS[command].options
    for spellings, default in SOCKEYE[command].items():
        first, *others = spellings.split()
        name = first.lstrip("-").replace("-", "_")
        if name in declared:
            assert {first, *others} <= {flag(name), *declared[name].aliases}
            ours = declared[name].default
            default = None if command == "translate" and name in ("batch_size", "prevent_unk") else default
            assert (list(ours) if isinstance(ours, tuple) else ours) == default or (
                default is None and ours in ("", (), (None, None))
            ), name
        else:
            for spelling in (first, *others):
                with pytest.raises(UserError, match=f"{flag(name)} is not supported"):
                    read_settings(COMMANDS[command].types, command, [spelling])


@pytest.mark.parametrize("command", SOCKEYE)
def test_every_abbreviation_that_sockeye_takes_means_the_same_here(command):
    """argparse itself says what each one means among Sockeye's flags."""
    theirs = [word for spellings in SOCKEYE[command] for word in spellings.split() if word.startswith("--")]
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.error = mock.Mock(side_effect=LookupError)
    for word in [*theirs, *(["--config"] if command not in ("average", "evaluate") else [])]:
        parser.add_argument(word, dest=word, action="store_true")
    ours = {word for name, option in COMMANDS[command].options.items() for word in (flag(name), *option.aliases)}
    for start in {word[:end] for word in theirs for end in range(3, len(word) + 1)}:
        try:
            (meant,) = vars(parser.parse_args([start]))
        except LookupError:
            assert spelled_out(start, command) == start
        else:
            assert spelled_out(f"{start}=1", command) == f"{meant}=1" and (start == meant or start not in ours)


def test_only_sockeyes_flags_can_be_abbreviated(read):
    assert read("--max-upd 3 --weight-dec=0.5") == read("--max-updates 3 --weight-decay 0.5")
    with pytest.raises(UserError, match="--ema-decay"):
        read("--ema 0.9")


def test_sockeyes_own_args_file_is_accepted(run, read, tmp_path):
    values = {key.split()[0][2:].replace("-", "_"): value for key, value in SOCKEYE["train"].items()}
    (tmp_path / "args.yaml").write_text(json.dumps(values | {"config": "elsewhere.yaml", "seed": 9}))
    settings = read(f"--config {tmp_path}/args.yaml")
    assert settings == read("--seed 9") and settings.notices == ()


def test_precedence_is_default_then_files_in_order_then_typed_flags(read, tmp_path):
    (tmp_path / "a").write_text("seed: 2\nmax_updates: 3\nmax_samples: 4\namp: true\n")
    (tmp_path / "b").write_text("max_updates: 30\nmax_samples: 40\n")
    config = read(f"--max-samples 400 --config {tmp_path}/a --config {tmp_path}/b --amp false")
    assert (config.loss.label_smoothing, config.seed, config.precision.amp) == (0.1, 2, False)
    assert (config.stopping.max_updates, config.stopping.max_samples) == (30, 400)


def test_a_pair_may_begin_with_a_minus_sign(corpus):
    words = f"--task speech --manifest {corpus} --validation-manifest {corpus} -o m --noise-share 1 --noise-snr -5:2.5"
    assert flat_values(read_train_settings(words.split()))["noise_snr"] == (-5, 2.5)


def test_words_and_a_namespace_agree(read):
    config = read("--num-layers 3:2 --transformer-preprocess : --tf32 false")
    values = flat_values(config)
    assert (values["num_layers"], values["transformer_preprocess"], values["tf32"]) == ((3, 2), ("", ""), False)
    assert read_train_settings(argparse.Namespace(**values)) == config
    loose = values | {"output": Path(config.output), "num_layers": "3:2", "transformer_model_size": 16}
    assert read_train_settings(argparse.Namespace(**loose)) == config


def test_all_errors_are_reported_at_once(read):
    with pytest.raises(UserError) as caught:
        read(
            "--max-updatez 3 --seed x --transformer-attention-heads 3 --amp --apex-amp --deepspeed-fp16 "
            "-vs missing.txt "
            "--learning-rate-scheduler-type linear-decay --label-smoothing 1.5"
        )
    named = "--max-updates --seed --transformer-attention-heads --apex-amp --deepspeed-fp16 missing.txt linear-decay"
    _, *lines = str(caught.value).splitlines()
    assert len(lines) == 8 and all(name in "".join(lines) for name in [*named.split(), "--label-smoothing"])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--initial-learning-rate nan", "--initial-learning-rate nan"),
        ("--num-layers 1:2:3", "--num-layers 3"),
        ("--num-embed 8", "--num-embed --transformer-model-size"),
        ("--transformer-model-size 16:32", "--weight-tying-type --transformer-model-size"),
        ("--transformer-preprocess r", "--transformer-preprocess 'r'"),
        ("--num-words 10:20", "--num-words shared"),
        ("--amp-level O2", "--amp-level --amp"),
        ("--subword none --subword-vocab-size 99", "--subword-vocab-size --subword"),
        ("--min-updates 5 --max-updates 4", "--min-updates --max-updates"),
        ("--encoder conformer", "--encoder --task speech"),
        ("--optimized-metric bleu", "--optimized-metric --decode-and-evaluate"),
        ("--optimized-metric bow-perplexity", "--optimized-metric bow-perplexity"),
        ("--cache-metric blue", "--cache-metric perplexity 'blue'"),
        ("--encoding klingon", "--encoding 'klingon'"),
        ("--env NAME", "--env 'NAME'"),
        ("--max-updates", "--max-updates"),
        ("--seed 1 2", "'2'"),
        ("--config=", "--config ''"),
    ],
)
def test_an_error_names_its_cause(run, flags, named):
    with pytest.raises(UserError) as caught:
        run.train(flags)
    assert set(named.split()) <= {word.strip(".,:") for word in str(caught.value).split()}
    assert not run.folder.exists()


@pytest.mark.parametrize("name", ["bleu", "a\tb", "=x"])
def test_a_custom_metric_with_a_taken_or_odd_name_is_refused(run, name):
    with pytest.raises(UserError, match=re.escape(repr(name))):
        run.train("--decode-and-evaluate 2", metrics=[Metric(name, len)])


def test_flags_without_effect_are_named(read):
    assert read().notes() == []
    notes = read("--momentum 0.9 --bucket-width 2 --no-bucketing --gradient-clipping-threshold 3").notes()
    named = {note.partition(":")[0] for note in notes}
    assert named == {"--momentum", "--no-bucketing, --bucket-width", "--gradient-clipping-threshold"}


@pytest.mark.parametrize(
    ("line", "is_quiet"),
    [
        ("-m m -q a.wav b.wav", True),
        ("--quiet a.wav -m m b.wav", True),
        ("a.wav -q false b.wav -m m", False),
        ("a.wav b.wav -m m --quiet", True),
    ],
)
def test_paths_may_stand_anywhere_among_the_flags(line, is_quiet):
    config = read_settings(TranscribeSettings, "transcribe", line.split())
    assert (config.audio, config.log.quiet) == (("a.wav", "b.wav"), is_quiet)


@pytest.mark.parametrize("path", ["val.TSV", "."])
def test_a_manifest_among_the_audio_files_is_pointed_to_its_flag(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wav.scp").touch()
    with pytest.raises(UserError, match="--input"):
        read_settings(TranscribeSettings, "transcribe", ["-m", "m", path])


def test_no_flag_of_train_is_taken_for_a_secret():
    for settings in train_settings().values():
        words = [word for name in options_of(settings) for word in (flag(name), "2", f"{flag(name)}=2")]
        assert masked_words(words) == words

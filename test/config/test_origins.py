"""Settings know where their values came from, and that decides which of them wins."""

import argparse
import dataclasses
import pickle
import re
import shlex

import pytest
import torch
import yaml

from sockeye_like import UserError
from sockeye_like.config.options import Source, flat_values
from sockeye_like.tasks.arguments import read_train_settings
from sockeye_like.train import TrainConfig, train
from test.helpers.runs import Run, assert_same_run, replace_preset, write_corpus

SHAPE = "--num-layers 1 --transformer-model-size 16 --transformer-feed-forward-num-hidden 16"


def words(run, flags):
    """Only the files, without the usual flags of a tiny run."""
    return [*run.words()[4 if "-d " in flags else 0 : 10], *shlex.split(flags)]


def stored(run):
    return yaml.safe_load((run.folder / "args.yaml").read_text())


@pytest.fixture
def read(run):
    return lambda flags: read_train_settings(words(run, flags))


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    run = Run(write_corpus(folder), folder / "model")
    run.train("--max-updates 1 --transformer-dropout-prepost 0.3 --optimized-metric chrf --decode-and-evaluate 2")
    return run.folder


def test_each_value_knows_its_origin(read, parent, text_file):
    file = text_file("seed: 1\nmax_updates: 5")
    settings = read(f"--finetune {parent} --config translation/small {file} --max-updates 7")
    names = "label_smoothing", "transformer_preprocess", "global_batch_size", "seed", "max_updates"
    sources = Source.DEFAULT, Source.PARENT, Source.PRESET, Source.FILE, Source.TYPED
    assert tuple(settings.origin(name).source for name in names) == sources
    assert settings.stopping.given("max_updates", "max_samples") == ["--max-updates"]


def test_a_typed_default_overrides_the_parent_model(read, parent):
    assert read(f"--finetune {parent}").model.transformer_dropout_prepost == (0.3, 0.3)
    typed = read(f"--finetune {parent} --transformer-dropout-prepost 0.1")
    assert typed.model.transformer_dropout_prepost == (0.1, 0.1)


@pytest.mark.parametrize("flag", ["--num-layers 6", "--task lm", "--transformer-norm rms"])
def test_a_typed_shape_that_is_not_the_parents_is_refused(read, parent, flag):
    with pytest.raises(UserError, match=f"{flag.split()[0]} .*--finetune.*{flag.split()[1]}"):
        read(f"--finetune {parent} {flag}")


def test_a_presets_shape_yields_to_the_parent_but_its_other_values_count(read, parent):
    settings = read(f"--finetune {parent} --config translation/small")
    assert (settings.model.num_layers, settings.stopping.optimized_metric) == ((1, 1), "bleu")
    assert any(re.search("--num-layers.*1:1.*--finetune", line) for _, line in settings.notices)


def test_fine_tuning_takes_the_parents_metric_where_it_can(read, parent):
    for flags, metric in (("", "chrf"), ("--decode-and-evaluate 0", "perplexity"), ("--optimized-metric ter", "ter")):
        assert read(f"--finetune {parent} {flags}").stopping.optimized_metric == metric


def test_fine_tuning_makes_a_checkpoint_each_epoch_unless_told(run, parent):
    flags = f"--finetune {parent} --batch-type sentence -b 8 --decode-and-evaluate 2"
    train(words(run, f"{flags} --max-updates 10"))
    # The interval is the run's own from then on, though an epoch now has fewer updates.
    train(words(run, f"{flags} --max-updates 15 --update-interval 2"))
    assert run.column("updates") == [0, 7, 14, 15] and "the best by chrf" in run.log
    train(words(told := run.beside("told"), f"{flags} --max-updates 10 --checkpoint-interval 4000"))
    assert told.column("updates") == [0, 10]


def test_a_typed_default_that_contradicts_prepared_data_is_refused(run, command, tmp_path):
    data, text = tmp_path / "data", " ".join(run.words()[:4])
    assert command(f"prepare_data {text} -o {data} --shared-vocab --word-min-count 2").status == 0
    with pytest.raises(UserError, match="--word-min-count.*2:2.*1:1"):
        train(words(run, f"-d {data} --word-min-count 1 --dry-run"))
    train(words(run, f"-d {data} --config translation/small {SHAPE} --max-updates 1 --decode-and-evaluate 1"))
    assert re.search("--subword .*prepared data.*unigram", run.log)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("translation/small --subword none", {"subword": "none", "byte_fallback": False}),
        ("translation/small --subword-model FILE", {"subword": "auto"}),
        ("translation/small --decode-and-evaluate 0", {"optimized_metric": "perplexity"}),
        ("translation/small-quick --amp false", {"amp": False, "amp_level": "O1"}),
        ("translation/small-quick --apex-amp", {"amp": False, "amp_level": "O1", "apex_amp": True}),
        ("speech/ctc --subword none", {"subword": "none", "subword_vocab_size": 8000}),
        ("speech/ctc --units char", {"subword": "auto", "subword_vocab_size": 8000}),
        ("speech/ctc --batch-type sentence --batch-size 4", {"global_batch_size": None}),
        ("speech/attention --objective ctc", {"ctc_weight": None}),
        ("speech/ctc --encoder rnn", {"intermediate_ctc_weight": 0}),
        ("speech/attention --ctc-weight 0", {"intermediate_ctc_weight": 0}),
        ("speech/streaming --chunk-frames 0", {"chunk_left_context": 0, "chunk_jitter": 0}),
        ("speech/streaming --objective attention", {"chunk_frames": 0, "chunk_right_context": 0}),
    ],
)
def test_a_typed_flag_switches_off_what_it_excludes_in_a_preset(run, flags, expected):
    file = str(run.corpus / "val.src")
    data = ["--manifest", file, "--validation-manifest", file, "-o", "m"] if "speech" in flags else run.words()[:10]
    values = flat_values(read_train_settings([*data, "--config", *flags.replace("FILE", file).split()]))
    assert {name: values[name] for name in expected} == expected


def test_what_is_switched_off_is_logged_and_typed_flags_still_exclude_each_other(read, run):
    notice, *_ = read(f"--config translation/small --subword-model {run.corpus}/val.src").notices
    assert re.search("--subword unigram.*translation/small.*--subword-model", notice[1])
    with pytest.raises(UserError, match="--subword .*--subword-model"):
        read(f"--subword bpe --subword-model {run.corpus}/val.src")


def test_lists_add_up_and_no_file_is_dropped_without_a_word(run, read):
    source, target = run.corpus / "val.src", run.corpus / "val.trg"
    assert read(f"-s {source} -t {target}").corpus.source == (str(run.corpus / "train.src"), str(source))
    train([*run.words("--max-updates 1"), "-vs", str(run.corpus / "train.src"), "-vt", str(run.corpus / "train.trg")])
    assert re.search(f"WARNING --validation-source.*{run.corpus}/train.src.*{source}", run.log)


def test_raw_text_without_subwords_gets_a_warning(run, command, text_file, tmp_path):
    raw = text_file("Two dogs play, in snow.\nA man sleeps!\n", "raw")
    split = text_file("two dogs play , in snow .\na man sleeps !\n", "split")
    for text, flags, warns in ((raw, "--subword none", True), (raw, "", False), (split, "", False)):
        trained = command(f"train {' '.join(run.words(f'-s {text} -t {text} --dry-run'))} {flags}")
        prepared = command(f"prepare_data -s {text} -t {text} -o {tmp_path}/data {flags}")
        assert all(result.status == 0 and ("add --subword" in result.err) == warns for result in (trained, prepared))


class TestResuming:
    FIRST = "optimizer: sgd\ninitial_learning_rate: 0.1\nbatch_size: 16\nlabel_smoothing: 0.2\ndecode_and_evaluate: 0"
    LATER = "optimizer: adamw\ninitial_learning_rate: 0.1\nbatch_size: 64\nweight_decay: 0.1\ndecode_and_evaluate: 0"

    @pytest.fixture
    def begun(self, run, monkeypatch, tmp_path):
        replace_preset(monkeypatch, tmp_path, "a/b", self.FIRST)
        train(words(run.beside("unbroken"), f"--config a/b {SHAPE} --max-updates 6"))
        train(words(run, f"--config a/b {SHAPE} --max-updates 3"))
        for name in ("a/b", "a/other"):
            replace_preset(monkeypatch, tmp_path, name, self.LATER)
        return run

    def test_what_only_a_preset_gave_yields_to_the_run(self, begun):
        train(words(begun, f"--config a/b {SHAPE} --max-updates 6"))
        assert_same_run(begun, begun.beside("unbroken"))
        assert re.search("--optimizer .*sgd.*a/b.*adamw", begun.log)

    @pytest.mark.parametrize("flags", ["--config a/b --optimizer adam", "--config a/other"])
    def test_what_the_user_chose_does_not(self, begun, flags):
        with pytest.raises(UserError, match="--optimizer: sgd -> adam"):
            train(words(begun, f"{flags} {SHAPE} --max-updates 6"))

    def test_a_default_that_has_changed_yields_to_the_run(self, run):
        run.train("--max-updates 1 --label-smoothing 0.3")
        origins = run.folder / "training_state" / "origins.json"
        with pytest.raises(UserError, match="--label-smoothing: 0.3 -> 0.1"):
            run.train("--max-updates 2")
        origins.write_text(origins.read_text().replace('"label_smoothing": "typed"', '"label_smoothing": "default"'))
        assert run.train("--max-updates 2").trained and stored(run)["label_smoothing"] == 0.3

    def test_a_run_without_origins_keeps_its_presets_values_but_not_over_a_typed_default(self, begun):
        (begun.folder / "training_state" / "origins.json").unlink()
        with pytest.raises(UserError, match="--label-smoothing: 0.2 -> 0.1"):
            train(words(begun, f"--config a/b {SHAPE} --max-updates 6 --label-smoothing 0.1"))
        train(words(begun, f"--config a/b {SHAPE} --max-updates 6"))
        assert (stored(begun)["optimizer"], stored(begun)["label_smoothing"]) == ("sgd", 0.2)
        assert_same_run(begun, begun.beside("unbroken"))

    def test_a_typed_default_survives_the_runs_own_argument_file(self, run, parent):
        flags = "--config translation/small --transformer-dropout-prepost 0.1 --decode-and-evaluate 1"
        train(words(run, f"--finetune {parent} {flags} --max-updates 1"))
        train(["--config", f"{run.folder}/args.yaml", "--max-updates", "2"])
        assert stored(run)["transformer_dropout_prepost"] == [0.1, 0.1] and run.column("updates")[-1] == 2


class TestTrainConfig:
    @pytest.fixture
    def files(self, run):
        names = {"source": "train.src", "target": "train.trg", "validation_source": "val.src"}
        return {name: run.corpus / file for name, file in (names | {"validation_target": "val.trg"}).items()}

    def settings(self, config):
        return read_train_settings(argparse.Namespace(**vars(config)))

    def test_it_takes_a_preset_and_trains_as_the_words_do(self, run, files):
        typed = run.beside("typed")
        config = TrainConfig(config="translation/small", output=run.folder, num_layers=1, max_updates=2, **files)
        assert (config.global_batch_size, config.num_layers) == (2048, 1)
        train(config)
        train(words(typed, "--config translation/small --num-layers 1 --max-updates 2"))
        torch.testing.assert_close(run.weights(), typed.weights(), rtol=0, atol=0)
        assert stored(run) == stored(typed) | {"output": str(run.folder)}

    def test_what_was_passed_counts_even_after_a_replace(self, files, parent):
        config = TrainConfig(finetune=parent, output="m", transformer_dropout_prepost=0.1, **files)
        for variant in (config, dataclasses.replace(config, seed=2), pickle.loads(pickle.dumps(config))):
            settings = self.settings(variant)
            assert (settings.model.transformer_dropout_prepost, settings.model.num_layers) == ((0.1, 0.1), (1, 1))

    def test_a_replace_overrides_the_preset_even_with_a_default(self, files):
        config = dataclasses.replace(TrainConfig(config="translation/small-quick", output="m", **files), amp=False)
        settings = self.settings(config)
        assert not settings.precision.amp and settings.origin("optimizer").source is Source.PRESET

    def test_an_unknown_name_is_a_type_error(self):
        with pytest.raises(TypeError, match="batch_sise"):
            TrainConfig(batch_sise=3)

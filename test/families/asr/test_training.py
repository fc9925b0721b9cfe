import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from sockeye_like import Interrupted, Metric, RunFailed, UserError, load
from sockeye_like.audio.sound import resampled
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus
from sockeye_like.demos.speech import write_recordings
from sockeye_like.families.asr.task import AsrTask
from sockeye_like.nn.norms import MaskedBatchNorm
from sockeye_like.tokenizers.splitters import Subwords
from sockeye_like.train import main, train
from test.helpers import ROOT
from test.helpers.faults import short_of_memory, signalled_after
from test.helpers.processes import python, rank, succeed
from test.helpers.runs import NO_DROPOUT, assert_close_run, assert_same_run, contents
from test.helpers.speech import CHUNKS

CONDITIONS = ["--gain-perturbation 9", "--noise-share 0.5", "--reverberation-share 0.5", "--telephone-share 0.5"]
CONDITIONS += ["--microphone-perturbation 6"]
AUGMENTED = f"--speed-perturbation 0.2 --frequency-masks 1 --time-masks 2 {' '.join(CONDITIONS)}"
FROM_SCRATCH = [path for path in sorted((ROOT / "arguments" / "speech").glob("*.yaml")) if path.stem != "finetune"]
KINDS = [
    "--objective ctc --conformer-norm batch --deltas 1 --r-drop 0.4 --num-layers 2 --intermediate-ctc-weight 0.3",
    "--objective attention --ctc-weight 0.3 --encoder transformer --subword bpe --subword-vocab-size 30",
    "--objective transducer --encoder rnn --units word",
    "--objective transducer --ctc-weight 0.3 --predictor-context 2 --amp --amp-dtype bfloat16 --amp-level O2",
    "--objective attention --amp --amp-dtype bfloat16",
    f"--objective ctc-crf --amp --amp-dtype bfloat16 --amp-level O2 {CHUNKS}",
    "--objective ctc-crf --crf-order 4 --encoder rnn --rnn-one-way --amp --amp-dtype bfloat16",
]


def add_row(run, name, samples, text, rate=8000):
    soundfile.write(run.corpus / name, samples, rate)
    with (run.corpus / "train.tsv").open("a") as manifest:
        manifest.write(f"{name}\t{text}\n")


@pytest.mark.long
@pytest.mark.parametrize("flags", KINDS)
def test_a_resumed_run_with_loader_threads_equals_an_unbroken_one_without(run, flags):
    unbroken, flags = run.beside("unbroken"), f"{flags} {AUGMENTED} --max-updates 12 --decode-and-evaluate 2"
    # An eager run gives the bits of a traced one, and starts sooner.
    unbroken.train(f"{flags} --execution eager")
    with signalled_after(3), pytest.raises(Interrupted):
        run.train(f"{flags} --loader-workers 2")
    run.train(f"{flags} --loader-workers 3")
    assert_same_run(run, unbroken)
    assert "wer-val" in run.rows()[0] and None not in run.column("cer-val")


@pytest.mark.long
@pytest.mark.parametrize("objective", ["ctc", "attention", "transducer --ctc-weight 0.2", f"ctc-crf {CHUNKS}"])
def test_two_workers_equal_one_that_accumulates(run, objective):
    single, flags = run.beside("one"), f"{AUGMENTED} --objective {objective} --max-updates 6 --optimizer sgd"
    succeed(2, main, run.words(flags))
    single.train(f"{flags} --update-interval 2 --execution eager")
    assert_close_run(run, single)


def with_global_batches(run, flags):
    words = run.words(f"{AUGMENTED} {NO_DROPOUT} --optimizer sgd --max-updates 4 --execution eager {flags}")
    return [word.replace("--batch-frames", "--global-batch-size") for word in words]


@pytest.mark.parametrize("flags", ["--r-drop 0.4", f"--objective ctc-crf {CHUNKS}"])
def test_each_recording_is_augmented_alike_however_its_batch_is_cut(run, monkeypatch, flags):
    train(with_global_batches(whole := run.beside("whole"), flags))
    monkeypatch.setattr("sockeye_like.tasks.speech.job._LARGEST_CPU_PASS", 250)
    train(with_global_batches(run, flags))
    assert_close_run(run, whole)
    assert "Passes: 1 " in whole.log and "Passes: 1 " not in run.log


def short_between_batch_norms(words):
    with short_of_memory(lambda update, rows: rank() and update == 2 and rows > 2, "backward", MaskedBatchNorm):
        main(words)


@pytest.mark.long
def test_a_worker_that_runs_out_of_memory_still_joins_the_sums_of_batch_norm(run):
    succeed(
        2,
        short_between_batch_norms,
        run.words("--conformer-norm batch --num-layers 2 --max-updates 3 --execution eager"),
    )
    assert "Update 2 ran out of memory on worker 1" in run.log and "skipped" not in run.log


def test_shifted_transcripts_are_refused_and_validating_on_training_data_is_named(run):
    write_recordings(manifest := run.folder.with_name("long.tsv"), 150, seed=2)
    header, *rows = (line.split("\t") for line in manifest.read_text().splitlines())
    run.train(flags := f"--manifest {manifest} --validation-manifest {manifest} --max-updates 1 --execution eager")
    assert re.findall("WARNING (.*): 150 recordings", run.log) == ["Validation scores will be too good"]
    shifted = [[row[0], later[1]] for row, later in itertools.pairwise(rows)]
    manifest.write_text("".join("\t".join(row) + "\n" for row in (header, *shifted)))
    with pytest.raises(UserError, match="out of step .*transcript"):
        run.train(f"{flags} --overwrite-output")


@pytest.mark.eager
def test_held_out_recordings_train_as_two_manifests_would(run):
    add_row(run, "untold.wav", np.ones(800) / 9, "")
    header, *rows = (run.corpus / "train.tsv").read_text().splitlines(keepends=True)
    (run.corpus / "reversed.tsv").write_text("".join([header, *rows[::-1]]))
    held, same = (
        {
            recording.id
            for recording in Manifest.read([f"{run.corpus}/{name}.tsv"], RecordingOptions())
            .held_apart(12, 30)[1]
            .recordings
        }
        for name in ("train", "reversed")
    )
    assert held == same and len(held) == 12 and "untold.wav" not in held
    for name, is_held in (("rest", False), ("val", True)):
        part = [row for row in rows if (row.split("\t")[0] in held) == is_held]
        (run.corpus / f"{name}.tsv").write_text("".join([header, *part]))
    by_hand, flags = run.beside("by_hand"), "--max-updates 6 --decode-and-evaluate 2"
    by_hand.train(f"{flags} --manifest {run.corpus}/rest.tsv")
    with signalled_after(3), pytest.raises(Interrupted):
        run.train(f"{flags} --validation-size 12")
    run.train(f"{flags} --validation-size 12")
    assert_same_run(run, by_hand)
    for more, message in (
        ("13", "--validation-size 13.* 24 "),
        (f"2 --validation-manifest {run.corpus}/val.tsv", "(?=.*--validation-manifest).*--validation-size"),
        (f"2 --prepared-data {run.corpus}", "Prepared.*--validation-manifest"),
    ):
        with pytest.raises(UserError, match=message):
            run.beside("refused").train(f"{flags} --validation-size {more}")


def test_batch_norm_on_workers_with_unequal_numbers_of_batches(run):
    flags = "--conformer-norm batch --batch-type sentence -b 8 --update-interval 2 --max-updates 2"
    succeed(2, main, run.words(flags))
    assert run.column("epoch") == [2]


@pytest.mark.eager
def test_augmentation_changes_training_alone(run):
    flags, plain = "--max-updates 1 --initial-learning-rate 1e-30", run.beside("plain")
    plain.train(flags)
    for number, augmentation in enumerate(
        ("--speed-perturbation 0.2", "--frequency-masks 2", "--time-masks 3", *CONDITIONS)
    ):
        (other := run.beside(str(number))).train(f"{flags} {augmentation}")
        assert other.column("perplexity-val") == plain.column("perplexity-val")
        assert other.column("perplexity-train") != plain.column("perplexity-train")


@pytest.mark.eager
def test_error_rates_and_custom_metrics_stop_a_run(run):
    flags = "--decode-and-evaluate 2 --optimized-metric cer --max-num-checkpoint-not-improved 1"
    state = run.train(f"{flags} --initial-learning-rate 1e-30", metrics=[Metric("lines", lambda found, _: len(found))])
    assert state.converged and state.checkpoint == 2 and run.column("lines-val") == [2, 2]


@pytest.mark.eager
def test_what_cannot_be_learned_from_is_left_out_and_counted(run):
    noise = np.random.default_rng(0).normal(0, 0.1, 80000)
    for name, samples, text in (("a", 760, "aa"), ("b", 760, "ab"), ("c", 100, "a"), ("d", 80000, "a"), ("e", 800, "")):
        add_row(run, f"{name}.wav", noise[:samples], text)
    run.train("--max-num-epochs 3 --max-duration 9 --speed-perturbation 0.5")
    assert "25 recordings kept, 4 dropped" in run.log and "skipped" not in run.log
    for reason, line in (("CTC", 26), ("a frame", 28), ("duration 9", 29), ("text", 30)):
        assert re.search(rf"{reason}\b[^(\n]*\(line {line}\)", run.log)


@pytest.mark.eager
def test_what_an_unsmoothed_label_model_rules_out_is_counted(run):
    with (run.corpus / "val.tsv").open("a") as manifest:
        manifest.write("train/0.wav\toooo\n")
    run.train("--objective ctc-crf --crf-order 2 --crf-smoothing none --max-updates 1 --decode-and-evaluate -1")
    assert re.search(r"unsmoothed[^(]*\(lines? .*10\)", run.log) and 1 < run.column("perplexity-val")[0] < 99
    run.train("--max-updates 1 --overwrite-output")
    assert not (run.folder / "labels.npz").exists()


@pytest.mark.eager
def test_a_label_model_must_fit_the_global_batch_and_not_the_default_one(run, monkeypatch):
    monkeypatch.setattr("sockeye_like.families.asr.family.MOST_BYTES", 2**23)
    flags = "--objective ctc-crf --batch-type sentence --max-updates 1 --decode-and-evaluate 0 --global-batch-size"
    with pytest.raises(UserError, match="--crf-order 3 does not fit"):
        run.train(f"{flags} 4096")
    run.train(f"{flags} 2")
    assert "Label model: order 3" in run.log


@pytest.mark.eager
def test_mixed_rates_and_channels_are_resampled_to_the_commonest(run):
    samples, _ = soundfile.read(run.corpus / "train" / "0.wav", dtype="float32")
    add_row(run, "high.flac", np.stack([resampled(samples, 8000, 44100)] * 2, 1), "one", 44100)
    run.train("--max-updates 1")
    corpus = SpeechCorpus.open(run.folder / "training_state" / "data")
    assert "sample_rate: 8000" in (run.folder / "config").read_text()
    np.testing.assert_allclose(corpus.features_of(24)[:, :-1], corpus.features_of(0)[:, :-1], atol=0.3)
    mean = run.weights()["front_end.mean"]
    np.testing.assert_allclose(mean, corpus.features[:].astype(float).mean(0), rtol=1e-5)


@pytest.mark.eager
def test_all_unreadable_rows_are_named_before_anything_is_wiped(run):
    run.train("--max-updates 1")
    before = contents(run.folder)
    (run.corpus / "train" / "3.wav").unlink()
    (run.corpus / "train" / "9.wav").write_text("not audio")
    with pytest.raises(UserError, match=r"(?s)line 5: .*3\.wav.*line 11: .*9\.wav"):
        run.train("--max-updates 1 --overwrite-output")
    assert contents(run.folder).keys() == before.keys()


@pytest.mark.eager
def test_other_recordings_are_refused_on_a_resume_but_another_format_is_not(run):
    run.train("--max-updates 1 --decode-and-evaluate 2")
    rows = [line.split("\t") for line in (run.corpus / "val.tsv").read_text().splitlines()[1:]]
    (run.corpus / "val.jsonl").write_text("".join(json.dumps({"audio": a, "text": t}) + "\n" for a, t in rows))
    assert (
        run.train(f"--max-updates 2 --decode-and-evaluate 2 --validation-manifest {run.corpus}/val.jsonl").updates == 2
    )
    add_row(run, "more.wav", np.zeros(8000), "one")
    with pytest.raises(UserError, match="training recordings: 24 recordings"):
        run.train("--max-updates 3 --decode-and-evaluate 2")


@pytest.mark.eager
def test_several_manifests_and_a_folder_train_the_model_of_one(run):
    header, *rows = (run.corpus / "train.tsv").read_text().splitlines(keepends=True)
    (run.corpus / "first.tsv").write_text(header + "".join(rows[:20]))
    (folder := run.corpus / "rest").mkdir()
    for name, text in (row.split("\t") for row in rows[20:]):
        shutil.copy(run.corpus / name, folder)
        (folder / Path(name).with_suffix(".txt").name).write_text(text)
    soundfile.write(folder / "unlabeled.wav", np.zeros(800), 8000)
    run.train(f"--manifest {run.corpus}/first.tsv {folder} --max-updates 3")
    (plain := run.beside("plain")).train("--max-updates 3")
    assert_same_run(run, plain)
    assert "1 without text (unlabeled.wav)" in run.log


@pytest.mark.eager
def test_a_channel_is_chosen_and_doubtful_audio_is_counted(run):
    samples, _ = soundfile.read(run.corpus / "train" / "0.wav")
    add_row(run, "opposed.wav", np.stack((samples, -samples), 1), "one")
    add_row(run, "call.wav", np.stack((samples, samples[::-1]), 1), "one")
    add_row(run, "silent.wav", 0 * samples, "one")
    for flags, row in (("", 24), ("--channel 0 --overwrite-output", 25)):
        run.train(f"--max-updates 1 {flags}")
        assert "1 of its recordings (line 28) is silent" in run.log
        corpus = SpeechCorpus.open(run.folder / "training_state" / "data")
        assert np.array_equal(corpus.features_of(row), corpus.features_of(0))


@pytest.mark.eager
def test_validation_takes_the_channel_of_prepared_data(run, command):
    for path in run.corpus.glob("*/*.wav"):
        samples, rate = soundfile.read(path)
        soundfile.write(path, np.stack((samples[::-1], samples), 1), rate)
    data, repeated, plain = run.corpus / "prepared", run.beside("repeated"), run.beside("plain")
    line = f"prepare_data --task speech --manifest {run.corpus}/train.tsv --num-mel-bins 16 --channel 1 -o {data}"
    assert command(line).status == 0
    plain.train("--channel 1 --max-updates 1")
    run.train(f"--prepared-data {data} --max-updates 1")
    assert_same_run(run, plain)
    repeated.train(f"--prepared-data {data} --channel 1 --max-updates 1")
    with pytest.raises(UserError, match="--channel .*1 .* 0"):
        run.beside("other").train(f"--prepared-data {data} --channel 0")


@pytest.mark.eager
def test_noise_from_a_folder_must_stay_the_same(run):
    (folder := run.corpus / "noise").mkdir()
    soundfile.write(folder / "a.wav", np.random.default_rng(0).normal(0, 0.1, 8000), 8000)
    run.train(f"--noise-share 1 --noise-folder {folder} --max-updates 1")
    (generated := run.beside("generated")).train("--noise-share 1 --max-updates 1")
    assert run.column("perplexity-train") != generated.column("perplexity-train")
    shutil.copy(folder / "a.wav", folder / "b.wav")
    with pytest.raises(UserError, match="--noise-folder: 1 files .* -> 2 files"):
        run.train(f"--noise-share 1 --noise-folder {folder} --max-updates 2")


@pytest.mark.eager
def test_prepared_data_trains_the_same_model(run, command):
    plain, data = run.beside("plain"), run.corpus / "prepared"
    line = f"prepare_data --task speech --manifest {run.corpus}/train.tsv --num-mel-bins 16 --max-processes 3 -o {data}"
    assert command(line).status == 0
    run.train(f"--prepared-data {data} --max-updates 3")
    plain.train("--max-updates 3")
    assert_same_run(run, plain)
    with pytest.raises(UserError, match="--sample-rate .*8000 .* 16000"):
        run.beside("other").train(f"--prepared-data {data} --sample-rate 16000")
    with pytest.raises(UserError, match="--task speech"):
        train(f"-d {data} -vs {run.corpus}/val.tsv -vt {run.corpus}/val.tsv -o {run.folder}2".split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-seq-len 5", "--max-seq-len.*--task translation"),
        ("--task translation", "--manifest.*--task speech"),
        ("--batch-size 5", "--batch-frames"),
        ("--optimized-metric ter", "--optimized-metric.*wer, cer"),
        ("--ctc-weight 0.5", "--ctc-weight.*--objective"),
        ("--chunk-frames 30", r"--chunk-frames.* 4\b"),
        ("--chunk-frames 8 --chunk-jitter 8", "--chunk-jitter.*--chunk-frames"),
        ("--chunk-frames 8 --objective attention", "--chunk-frames.*--objective"),
        ("--teacher-model other", "(?=.*--chunk-frames).*--teacher-model"),
        ("--objective ctc-crf --crf-order 5 --batch-frames 30000000", "--crf-order 5.*--crf-order 2"),
        ("--subsampling 3", "--subsampling.*1, 2, 4, 8"),
        ("--subsampling 8 --stack-frames 16", "24 dropped.*--subsampling"),
    ],
)
def test_flags_that_do_not_fit(run, flags, message):
    with pytest.raises(UserError, match=message):
        run.train(flags)


@pytest.mark.long
@pytest.mark.parametrize("preset", FROM_SCRATCH, ids=lambda path: path.stem)
def test_a_preset_needs_only_manifests_and_an_output_in_any_alphabet(run, command, preset):
    text = " ".join(chr(ord("你") + number) + chr(ord("好") + number) for number in range(60))
    add_row(run, "han.wav", np.random.default_rng(0).normal(0, 0.1, 9 * 44100), text, 44100)
    line = f"train --config {preset} {' '.join(run.words()[:6])}"
    dry = command(f"{line} --dry-run")
    assert dry.status == 0 and "no effect" not in dry.err and "25 recordings kept" in dry.out, dry.err
    assert not run.folder.exists() and command(f"{line} --max-updates 2").status == 0
    assert len(load(run.folder).transcribe([run.corpus / "han.wav"], beam_size=1)) == 1


def test_without_the_extra_the_message_says_what_to_install(run):
    script = "import sys; sys.modules['soundfile'] = None; from sockeye_like.train import main; main()"
    ended = python("-c", script, *run.words())
    assert ended.returncode == 2 and "pip install 'sockeye-like[speech]'" in ended.stderr, ended.stderr


def test_running_out_of_memory_on_one_recording_names_the_flag_that_leaves_it_out(run, monkeypatch):
    monkeypatch.setattr(AsrTask, "loss", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunFailed, match="memory.*--max-duration"):
        run.train("--max-updates 1")


@pytest.mark.eager
def test_muon_leaves_the_layers_on_top_of_a_transducer_to_adamw(run):
    """Stored optimizer states depend on these groups."""
    run.train("--objective transducer --ctc-weight 0.3 --optimizer muon --max-updates 1")
    names = torch.load(run.states()[-1], weights_only=True)["muon_matrices"]
    assert list(dict.fromkeys(name.split(".")[0] for name in names)) == ["subsampling", "encoder", "predictor"]


def test_a_given_subword_model_makes_the_units(run, tmp_path):
    given = Subwords.learn(["one two three four five six seven eight nine zero"] * 9, "bpe", 30)
    (tmp_path / "given").write_bytes(given.model)
    run.train(f"--subword-model {tmp_path}/given --max-updates 1 --execution eager")
    assert (run.folder / "subword.model").read_bytes() == given.model and "0.00% unknown" in run.log

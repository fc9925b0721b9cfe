"""Tiny runs of each stored format. ``python -m test.helpers.stored_formats FOLDER [RUN...]`` writes new fixtures."""

import contextlib
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import soundfile
from torch import nn

from sockeye_like import load
from sockeye_like.demos.speech import write_recordings
from sockeye_like.train import train
from test.helpers import runs

#: Without dropout, so that results do not hang on torch's random numbers
TINY = (
    f"{runs.NO_DROPOUT} --num-layers 1 --transformer-model-size 8 --transformer-attention-heads 2 "
    "--transformer-feed-forward-num-hidden 8 --initial-learning-rate 0.01 --decode-and-evaluate 0 "
    "--batch-type sentence --checkpoint-interval 5 --use-cpu --quiet"
)
TEXT = "-vs val.src -vt val.trg"
SPEECH = "--task speech --validation-manifest sung.tsv --subsampling-channels 2 --max-updates 5"
#: For a speech preset: nothing that draws random numbers, or whose rounding depends on the processor
STEADY_SPEECH = (
    f"{SPEECH} --manifest sung.tsv --num-mel-bins 8 --amp false --optimizer adam --learning-rate-warmup 0 "
    "--learning-rate-scheduler-type none --optimized-metric perplexity --speed-perturbation 0 --frequency-masks 0 "
    "--time-masks 0 --noise-share 0 --reverberation-share 0 --telephone-share 0 --microphone-perturbation 0 "
    "--global-batch-size 8"
)
PREPARED = {
    "prepared_text": "-s train.src -t train.trg --shared-vocab --subword unigram --subword-vocab-size 24",
    "prepared_speech": "--task speech --manifest sung.tsv --num-mel-bins 8",
}
RUNS = {
    "translation": f"-d prepared_text {TEXT} --ema-decay 0.9 --max-updates 10",
    "lm": "--task lm -t train.trg -vt val.trg --decoder rnn --max-updates 5",
    "ctc-crf": f"-d prepared_speech {SPEECH} --objective ctc-crf --encoder conformer --chunk-frames 24",
    "attention": f"-d prepared_speech {SPEECH} --objective attention --ctc-weight 0.3",
    "transducer": f"-d prepared_speech {SPEECH} --objective transducer --encoder rnn",
    # It ends between checkpoints, so its state has a second file with the best one.
    "provisional": "--task lm -t train.trg -vt val.trg --max-updates 7",
    "small": f"--config translation/small -s train.src -t train.trg {TEXT} --byte-fallback false --average-best 0 "
    "--subword-vocab-size 24 --optimized-metric perplexity --learning-rate-warmup 1 --global-batch-size 8 "
    "--initial-learning-rate 0.1 --checkpoint-interval 30 --max-updates 30",
    "ctc": f"--config speech/ctc {STEADY_SPEECH} --num-layers 2 --conformer-kernel-size 3",
    "streaming": f"--config speech/streaming {STEADY_SPEECH} --chunk-frames 24 --chunk-jitter 0 "
    "--initial-learning-rate 0.05 --checkpoint-interval 30 --max-updates 30",
}
#: The runs whose states are kept, and the update that each is resumed to
RESUMED = {"translation": 20, "ctc-crf": 10, "provisional": 15, "small": 60, "ctc": 10}


def wrap_feed_forward(model):
    """The ``modify_model`` of the fixture ``modified_run``, so it must not change."""
    layer = model.decoder.layers[0]
    layer.feed_forward = nn.Sequential(layer.feed_forward, nn.Tanh(), nn.Linear(8, 8))
    return model


def train_in(folder, name, flags=""):
    size = "" if "--global-batch-size" in RUNS[name] else "--batch-size 8"
    with contextlib.chdir(folder):
        return train(shlex.split(f"{TINY} {size} {RUNS[name]} -o {name} {flags}"))


def results_of(folder, name):
    """A text, and its score."""
    model = load(folder / name, use_cpu=True)
    if "speech" in RUNS[name]:
        best = model.transcriptions(folder / "sung.tsv")[0]
    else:
        best = model.nbest(["B" if "--task lm" in RUNS[name] else "a b c"], 1, max_output_length=6)[0][0]
    return [best.text, best.score]


def write_fixtures(folder, names):
    runs.write_corpus(folder)
    write_recordings(folder / "sung.tsv", 2, seed=0)
    for path in folder.glob("sung/*.wav"):
        samples, rate = soundfile.read(path)
        soundfile.write(path, samples, rate, "PCM_U8")
    for name, flags in PREPARED.items():
        if any(name in RUNS[run] for run in names):
            command = [sys.executable, "-m", "sockeye_like.prepare_data", *flags.split(), "-o", name]
            subprocess.run(command, cwd=folder, check=True)
    expected = {name: {"perplexity": train_in(folder, name).best_metric} for name in names}
    for name, entry in expected.items():
        entry["results"] = results_of(folder, name)
        if name in RESUMED:
            unbroken = train_in(folder, name, f"--max-updates {RESUMED[name]} -o unbroken")
            entry["later perplexity"] = unbroken.best_metric
            shutil.rmtree(folder / "unbroken")
        _trim(folder / name)
    for pattern in ("*/log", "*/.lock", "*/.owner", "*/launches.jsonl"):
        for path in folder.glob(pattern):
            path.unlink()
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def _trim(run):
    (run / "params.best").resolve().replace(run / "params.best")
    states = sorted((run / "training_state").glob("state.*"))
    older = [path for state in states[:-1] for path in state.parent.glob(f"*{state.name.removeprefix('state')}")]
    for path in (*run.glob("params.0*"), *older, run / "training.png", run / "metrics.csv"):
        path.unlink()
    shutil.rmtree(run / "tensorboard")
    if run.name not in RESUMED:
        shutil.rmtree(run / "training_state")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).resolve(), sys.argv[2:] or RUNS)

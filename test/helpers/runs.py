"""Tiny training runs on a made-up task: capitalising a few letters and moving the first to the end."""

import hashlib
import random
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sockeye_like import Metric
from sockeye_like.train import train

TINY = (
    "--num-layers 1 --transformer-model-size 16 --transformer-attention-heads 2 "
    "--transformer-feed-forward-num-hidden 16 --batch-type sentence --batch-size 8 "
    "--initial-learning-rate 0.01 --decode-and-evaluate 0 --checkpoint-interval 5"
)
NO_DROPOUT = "--transformer-dropout-attention 0 --transformer-dropout-act 0 --transformer-dropout-prepost 0"
LEARNING = (
    f"{NO_DROPOUT} --transformer-model-size 32 --transformer-attention-heads 4 --batch-size 32 "
    "--learning-rate-scheduler-type linear-decay --learning-rate-warmup 30 --max-updates 500 "
    "--checkpoint-interval 500 --gradient-clipping-type norm --optimizer-betas 0.9:0.98"
)
TIMINGS = ("time-elapsed", "decode-walltime-val", "avg-sec-per-sent-val")


def write_corpus(folder, pairs=52, seed=0):
    """At the usual batch size of 8, an epoch has 7 batches."""
    generator = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in (("train", pairs), ("val", 20)):
        lines = [generator.choices("abcdefgh", k=generator.randint(2, 5)) for _ in range(count)]
        (folder / f"{name}.src").write_text("".join(" ".join(line) + "\n" for line in lines))
        (folder / f"{name}.trg").write_text("".join(" ".join(line[1:] + line[:1]).upper() + "\n" for line in lines))
    return folder


@dataclass(frozen=True)
class Run:
    corpus: Path
    folder: Path
    usual_flags = TINY

    def beside(self, name):
        return replace(self, folder=self.folder.with_name(name))

    def words(self, flags=""):
        names = {"-s": "train.src", "-t": "train.trg", "-vs": "val.src", "-vt": "val.trg"}
        if "--prepared-data" in flags:
            del names["-s"], names["-t"]
        typed = shlex.split(f"{self.usual_flags} {flags}")
        # Lists add up, so a file in `flags` must take the place of the usual one.
        files = [word for flag, name in names.items() if flag not in typed for word in (flag, str(self.corpus / name))]
        return [*files, "-o", str(self.folder), *typed]

    def train(self, flags="", **hooks):
        return train(self.words(flags), **hooks)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def rows(self):
        """The metrics file, timings aside."""
        lines = [line.split("\t") for line in (self.folder / "metrics").read_text().splitlines()]
        assert [line[0] for line in lines] == [str(number + 1) for number in range(len(lines))]
        rows = [dict(field.split("=") for field in line[1:]) for line in lines]
        return [{key: value for key, value in row.items() if key not in TIMINGS} for row in rows]

    def column(self, key):
        return [None if row.get(key, "None") == "None" else float(row[key]) for row in self.rows()]

    def weights(self, name=None):
        return torch.load(self.folder / (name or f"params.{len(self.rows()):05d}"), weights_only=True)

    def states(self):
        return sorted((self.folder / "training_state").glob("state.*.pt"))

    def checkpoints_kept(self):
        return sorted(int(path.suffix[1:]) for path in self.folder.glob("params.0*"))


class EagerRun(Run):
    usual_flags = f"{TINY} --execution eager"


def assert_same_run(one, other):
    assert one.rows() == other.rows()
    for name in (None, "params.best"):
        torch.testing.assert_close(one.weights(name), other.weights(name), rtol=0, atol=0)


def assert_close_run(one, other):
    torch.testing.assert_close(one.weights(), other.weights(), rtol=1e-4, atol=1e-5)
    for key in ("updates", "epoch", "perplexity-train", "perplexity-val"):
        torch.testing.assert_close(one.column(key), other.column(key), rtol=1e-4, atol=0)


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest())
        for path in [folder, *folder.rglob("*")]
    }


def replace_preset(monkeypatch, folder, name, content):
    """As a later release might."""
    path = folder / "presets" / f"{name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    monkeypatch.setattr("sockeye_like.config.argument_files.PRESET_FOLDER", folder / "presets")


SCRIPTED = "--decode-and-evaluate 1 --optimized-metric scripted --checkpoint-interval 1"


def scripted(*scores, higher_is_better=True):
    """A metric with these values, and then the last one for ever. None raises."""
    left = list(scores)
    return [Metric("scripted", lambda *_: float(left.pop(0) if len(left) > 1 else left[0]), higher_is_better)]


@dataclass(frozen=True)
class LanguageModelRun(Run):
    def words(self, flags=""):
        data = "" if "--prepared-data" in flags else f"-t {self.corpus}"
        return shlex.split(
            f"--task lm {data} -vt {self.corpus} -o {self.folder} {TINY} --decode-and-evaluate 500 {flags}"
        )

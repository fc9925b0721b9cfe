"""A task is one entry in the table. This one learns to double a number, and no module of the package knows of it."""

import contextlib
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from sockeye_like import Loss, Translation, UserError, load
from sockeye_like.config import kinds
from sockeye_like.config.options import Options, group, option
from sockeye_like.core.protocols import Job
from sockeye_like.data.batching import Lengths, ShuffledBatchLoader, sorted_batches
from sockeye_like.data.options import OrderOptions
from sockeye_like.families.options import TaskSettings
from sockeye_like.inference.base import Inference
from sockeye_like.storage.model_dir import BEST_NAME, CONFIG_NAME, config_bytes
from sockeye_like.storage.weights import load_weights
from sockeye_like.tasks.table import TASKS, TaskSpec

NUMBERS = torch.arange(1.0, 9.0)[:, None]


@dataclass(frozen=True, kw_only=True)
class ScalingOptions(Options):
    """Scaling."""

    factor: int = option(2, kinds.integer(1), "What to multiply by.")


@dataclass(frozen=True, kw_only=True)
class ScalingSettings(TaskSettings):
    scaling: ScalingOptions = group(ScalingOptions)
    batches: OrderOptions = group(OrderOptions, batch_type="sentence", batch_size=4)

    @property
    def metrics(self):
        return {"loss": False, "perplexity": False, "exact": True}


def rounded(model, numbers):
    return [str(round(value)) for value in model(numbers)[:, 0].tolist()]


class Scaling:
    """The data module, the task and the checkpoint decoder in one."""

    paths, shown = (), ("exact",)
    scorers = {"exact": lambda outputs, references: float(np.mean(np.array(outputs) == references))}

    def __init__(self, settings):
        self.settings, self.factor = settings, settings.scaling.factor

    def identify(self):
        return {}

    def prepare(self, scratch):
        pass

    @contextlib.contextmanager
    def open(self, scratch):
        self.model, batches = torch.nn.Linear(1, 1, bias=False), self.settings.batches
        data = Lengths(*np.ones((2, len(NUMBERS)), int)), lambda rows: NUMBERS[rows.tolist()]
        files = {CONFIG_NAME: config_bytes("scaling", {}), "factor.txt": str(self.factor).encode()}
        batch_loader = ShuffledBatchLoader(*data, batches, self.settings.seed)
        yield Job(self, batch_loader, sorted_batches(*data, batches), Decoder(self), math.inf, files, [])

    def inputs(self, batch, training):
        return (batch,)

    def loss(self, outputs, batch):
        return Loss((outputs - self.factor * batch).square().sum(), len(batch))


class Decoder:
    def __init__(self, task):
        self.task, self.scorers, self.shown = task, task.scorers, task.shown
        self.inputs, self.references = (
            rounded(lambda numbers, by=by: numbers * by, NUMBERS) for by in (1, task.factor)
        )
        self.sources = self.inputs

    def decode(self, at_each_step):
        return rounded(self.task.model, NUMBERS)

    def whole_words(self, line):
        return line


class ScalingInference(Inference):
    advice = "This model multiplies numbers. Use translate."

    def __init__(self, options, device):
        self.model = torch.nn.Linear(1, 1, bias=False)
        self.model.load_state_dict(load_weights(Path(options.models[0], BEST_NAME)))

    def nbest(self, lines, size, target_prefixes, search):
        outputs = rounded(self.model, torch.tensor([[float(line)] for line in lines]))
        return [[Translation(text=text, score=0.0, tokens=(text,))] for text in outputs]


@pytest.fixture(autouse=True)
def one_more_entry(monkeypatch):
    entry = TaskSpec(ScalingSettings, Scaling, ScalingInference, command="load", model_files=r"factor\.txt")
    monkeypatch.setitem(TASKS, "scaling", entry)


def test_it_gets_flags_checkpoint_decoding_and_load(command, run):
    flags = "--optimizer sgd --initial-learning-rate 0.01 --checkpoint-interval 10 --optimized-metric exact"
    line = f"train --task scaling --factor 3 -o {run.folder} {flags} --max-updates 20"
    assert (result := command(line)).status == 0, result.err
    assert run.column("exact-val")[-1] == 1 and "the best by exact" in run.log
    assert (run.folder / "decode.output.0.00002").read_text().split() == [str(3 * number) for number in range(1, 9)]
    model = load(run.folder)
    assert model.translate(["11", "20"]) == ["33", "60"]
    with pytest.raises(UserError, match="multiplies numbers"):
        model.transcribe([])
    assert "--factor: 3 -> 4" in command(f"{line} --factor 4").err
    misused = command(f"translate -m {run.folder}")
    assert misused.status == 2 and "scaling" in misused.err and "load" in misused.err
    run.train("--max-updates 1 --overwrite-output")
    assert not (run.folder / "factor.txt").exists()


def test_its_flags_are_its_own(command, run):
    shown = command("train --help all").out
    assert "Scaling:" in shown and "What to multiply by." in shown and "{translation,lm,speech,scaling}" in shown
    with pytest.raises(UserError, match="--factor.*--task scaling.*translation"):
        run.train("--factor 3")
    refusal = command(f"train --task scaling -o {run.folder} --num-layers 2").err
    assert re.search("--num-layers.*translation.*lm.*speech.*scaling", refusal)

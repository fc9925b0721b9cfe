"""One of our models as a Sockeye model folder, so that both can decode with the very same weights."""

import shlex
from pathlib import Path

import torch

from benchmarks.harness import run_python, sockeye_environment
from sockeye_like.config.options import as_typed, flag, plain_values
from sockeye_like.families.transformer.family import Transformer
from sockeye_like.nn.sockeye_weights import from_sockeye
from sockeye_like.storage.lines import read_lines


def write_split(stored: Transformer, source: Path, destination: Path, count: int | None = None) -> Path:
    lines = list(read_lines(str(source), "utf-8"))[:count]
    destination.write_text("".join(" ".join(stored.tokenizers.target.splitter.split(line)) + "\n" for line in lines))
    return destination


def write_twin(model: Path, training_text: tuple[Path, Path], folder: Path) -> Path:
    """Sockeye lays the folder out itself, in a run of one update, and then the weights are replaced."""
    stored, twin = Transformer.read(model), folder / "twin"
    options = stored.config.shape.options
    words = ["-o", twin, "--max-updates", 1, "--decode-and-evaluate", 0, "--use-cpu"]
    for side, name, text in zip("st", ("source", "target"), training_text, strict=True):
        words += [f"-{side}", write_split(stored, text, folder / name), f"--{name}-vocab"]
        words += [model / f"vocab.{'src' if side == 's' else 'trg'}.0.json"]
        words += [f"-v{side}", write_split(stored, text, folder / f"few.{name}", 10)]
    for name, value in plain_values(options).items():
        if options.changed(name):
            words += [flag(name)] if value is True else [flag(name), as_typed(value)]
    run_python(["-m", "benchmarks.sockeye_commands", shlex.join(["train", *map(str, words)])], sockeye_environment())
    weights, ours = torch.load(twin / "params.best", weights_only=True), stored.model.state_dict()
    for name, tensor in weights.items():
        # Converting a tensor of its own indices shows where each element belongs.
        for our_name, places in from_sockeye({name: torch.arange(tensor.numel()).view_as(tensor)}, options).items():
            tensor.view(-1)[places.flatten()] = ours[our_name].flatten()
    torch.save(weights, twin / "params.best")
    return twin

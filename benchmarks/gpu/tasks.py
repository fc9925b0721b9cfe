"""A small job of each kind, with its data, and the precisions to train it in."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.gpu.bench import Bench, Skip
from benchmarks.gpu.corpus import Corpus, text_files
from sockeye_like import Loss, Trainer, TrainState, UserError
from sockeye_like.demos.speech import write_recordings
from sockeye_like.train import TrainConfig, train
from sockeye_like.training.precision.apex import import_amp

Settings = dict[str, Any]

PRECISIONS: dict[str, Settings] = {
    "float32": {"tf32": False},
    "tf32": {},
    **{
        f"{dtype} {level}": {"amp": True, "amp_dtype": dtype, "amp_level": level}
        for dtype in ("bfloat16", "float16")
        for level in ("O1", "O2")
    },
    "Apex": {"apex_amp": True},
}
SAMPLE_RATE = 16_000
#: Heads of 32 numbers are a size that all of CUDA's fused attention kernels take.
_SHAPE = {
    "num_layers": 2,
    "transformer_model_size": 64,
    "transformer_attention_heads": 2,
    "transformer_feed_forward_num_hidden": 128,
}
_BATCHES = {"batch_type": "sentence", "batch_size": 8, "decode_and_evaluate": 0}
_NO_DROPOUT = {f"transformer_dropout_{place}": 0.0 for place in ("attention", "act", "prepost")}


@dataclass(frozen=True)
class Task:
    name: str
    #: Takes the settings of a run as keywords
    train: Callable[..., TrainState]
    executions: tuple[str, ...] = ("trace", "eager")
    overflows_float16: bool = False


def tasks_of(group: str, bench: Bench, has_dropout: bool = False) -> list[Task]:
    """Without dropout, a GPU computes what the CPU does."""
    folder = bench.new_folder()
    folder.mkdir()
    groups = {"text": _text, "speech": _speech, "pretrained": _pretrained, "pretrained-speech": _pretrained_speech}
    return groups[group](folder, has_dropout)


def precision_settings(name: str, bench: Bench, task: Task) -> Settings:
    """With the device. Raises `Skip` for one that cannot work."""
    bench.require_type(name.split()[0])
    if name.startswith(("float16", "Apex")) and task.overflows_float16:
        raise Skip("This model overflows in float16.")
    return PRECISIONS[name] | {"use_cpu": bench.is_rehearsal}


def precisions_on(bench: Bench) -> list[str]:
    names = [name for name in PRECISIONS if name != "Apex"]
    if not bench.is_rehearsal:
        try:
            import_amp()
            return [*names, "Apex"]
        except UserError as error:
            with bench.case("Apex"):
                raise Skip(error) from None
    return names


def usual_half(bench: Bench) -> str:
    """What --amp chooses."""
    return "bfloat16 O1" if bench.runs_bfloat16 else "float16 O1"


def train_with(**settings: Any) -> TrainState:
    hooks = {name: settings.pop(name, ()) for name in ("callbacks", "update_callbacks")}
    return train(TrainConfig(**settings, quiet=True), **hooks)


def _task(name: str, settings: Settings, **traits: Any) -> Task:
    return Task(name, functools.partial(train_with, **_BATCHES | settings), **traits)


def _text(folder: Path, has_dropout: bool) -> list[Task]:
    files = text_files(Corpus.write(folder / "text", 64, vocabulary_size=300).folder)
    shape = _SHAPE | ({} if has_dropout else _NO_DROPOUT)
    modern = {
        "transformer_positional_embedding_type": "rotary",
        "transformer_norm": "rms",
        "transformer_key_value_heads": 1,
    }
    return [
        _task("translation", files | shape),
        _task("translation with an LSTM decoder and R-Drop", files | shape | {"decoder": "rnn", "r_drop": 1.0}),
        _task(
            "language model", {k: v for k, v in files.items() if "source" not in k} | shape | modern | {"task": "lm"}
        ),
        Task("Trainer", functools.partial(_train_custom_model, 0.1 * has_dropout)),
    ]


def _speech(folder: Path, has_dropout: bool) -> list[Task]:
    shape = _SHAPE | {"encoder": "conformer", "units": "word", "num_mel_bins": 24, "subsampling_channels": 8}
    shape |= _recordings(folder) | ({"time_masks": 1, "speed_perturbation": 0.1} if has_dropout else _NO_DROPOUT)
    chunks = {"chunk_frames": 24, "chunk_left_context": 16, "chunk_right_context": 12}
    return [
        _task("ctc", shape | {"objective": "ctc"}),
        _task("transducer", shape | {"objective": "transducer", "ctc_weight": 0.3}),
        _task("attention", shape | {"objective": "attention", "ctc_weight": 0.3}),
        _task("ctc-crf in chunks", shape | chunks | {"objective": "ctc-crf"}),
    ]


def _pretrained(folder: Path, has_dropout: bool) -> list[Task]:
    from test.helpers import hf_text

    data = text_files(hf_text.write_corpus(folder, 64)) | {"source_lang": "en", "target_lang": "de"}

    def tuning(name: str, **more: Any) -> Settings:
        return data | more | {"finetune": _parent(hf_text.build(hf_text.FAMILIES[name], folder / name), has_dropout)}

    return [
        _task("Qwen2 with LoRA", tuning("qwen2", lora_rank=4), executions=("eager",)),
        _task("Marian", tuning("marian"), executions=("eager",)),
        _task("T5", tuning("t5"), executions=("eager",), overflows_float16=True),
    ]


def _pretrained_speech(folder: Path, has_dropout: bool) -> list[Task]:
    from test.helpers import hf_speech

    data = _recordings(folder)
    parents = {name: _parent(hf_speech.build(name, folder / name), has_dropout) for name in ("whisper", "xls-r")}
    return [
        _task("Whisper", data | {"finetune": parents["whisper"], "source_lang": "en"}, executions=("eager",)),
        _task("wav2vec2", data | {"finetune": parents["xls-r"]}, executions=("eager",)),
    ]


def _recordings(folder: Path) -> Settings:
    write_recordings(folder / "train.tsv", 48, seed=0, rate=SAMPLE_RATE)
    write_recordings(folder / "val.tsv", 4, seed=1, rate=SAMPLE_RATE)
    return {"task": "speech", "manifest": str(folder / "train.tsv"), "validation_manifest": str(folder / "val.tsv")}


def _parent(folder: Path, has_dropout: bool) -> str:
    config = json.loads((folder / "config.json").read_text())
    rates = {} if has_dropout else {name: 0.0 for name in config if "dropout" in name or "layerdrop" in name}
    (folder / "config.json").write_text(json.dumps(config | rates))
    return str(folder)


class _Classification:
    def __init__(self, dropout: float) -> None:
        layers = nn.Conv1d(4, 16, 3), nn.GELU(), nn.Flatten(), nn.LayerNorm(96), nn.Dropout(dropout), nn.Linear(96, 5)
        self.model = nn.Sequential(*layers)

    def inputs(self, batch: list[Tensor], training: bool) -> tuple[Tensor]:
        return (batch[0],)

    def loss(self, outputs: tuple[Tensor], batch: list[Tensor]) -> Loss:
        return Loss(nn.functional.cross_entropy(outputs[0].float(), batch[1], reduction="sum"), len(batch[1]))


def _train_custom_model(dropout: float, **settings: Any) -> TrainState:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64, 4, 8), torch.randint(5, (64,)))
    return Trainer(_Classification(dropout), data, data, batch_size=8, quiet=True, **settings).fit()

"""One model, corpus and batch size, in the words of each trainer."""

import collections
from dataclasses import dataclass
from pathlib import Path

import yaml

from benchmarks.harness import corpus_file
from sockeye_like.storage.lines import read_lines

FILES = {"-s": "train.en", "-t": "train.de", "-vs": "val.en", "-vt": "val.de"}
_DROPOUT = 0.1
_NEVER = 10**6


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner_width: int
    heads: int
    cpu_batch: int
    gpu_batch: int

    @property
    def flags(self) -> list[object]:
        return [
            *("--num-layers", self.layers, "--transformer-model-size", self.width),
            *("--transformer-feed-forward-num-hidden", self.inner_width, "--transformer-attention-heads", self.heads),
        ]


SHAPES = {
    "small": Shape(4, 128, 256, 4, 4096, 16384),
    "base": Shape(6, 512, 2048, 8, 2048, 8192),
    "big": Shape(6, 1024, 4096, 16, 2048, 8192),
}


def operations_a_token(layers: int, width: int, inner_width: int, vocabulary: int, source_share: float = 1) -> float:
    """Six for each weight of a matrix that a token passes; padding and attention scores do not count."""
    layer = 6 * width**2 + 2 * width * inner_width
    return 6 * (layers * layer * (1 + source_share) + width * vocabulary)


def text_flags(data: Path) -> list[object]:
    return [word for flag, name in FILES.items() for word in (flag, corpus_file(data, name))]


class Workload:
    """Copies the text to `folder`. With `vocabulary`, words are told apart by their line until there are so many."""

    def __init__(self, data: Path, folder: Path, shape: Shape, on_gpu: bool, vocabulary: int | None = None) -> None:
        self._folder, self._shape, self._on_gpu = folder, shape, on_gpu
        self.batch_size = shape.gpu_batch if on_gpu else shape.cpu_batch
        counts, sizes = collections.Counter[str](), {}
        for name in FILES.values():
            lines = [line.split() for line in read_lines(str(corpus_file(data, name)), "utf-8")]
            if vocabulary:
                lines = [[f"{word}_{number % 16}" for word in line] for number, line in enumerate(lines)]
            (folder / name).write_text("".join(" ".join(line) + "\n" for line in lines))
            sizes[name] = sum(len(line) + 1 for line in lines)
            if name.startswith("train"):
                counts.update(word for line in lines for word in line)
        self._words = counts.most_common(vocabulary)
        self._source_share = sizes["train.en"] / sizes["train.de"]

    @property
    def vocabulary_size(self) -> int:
        return len(self._words)

    @property
    def operations_a_token(self) -> float:
        shape = self._shape
        return operations_a_token(
            shape.layers, shape.width, shape.inner_width, self.vocabulary_size, self._source_share
        )

    def sockeye_flags(self, output: str) -> list[object]:
        """Also ours. Dropout and label smoothing are 0.1 by default."""
        return [
            *(*text_flags(self._folder), *self._shape.flags, "--batch-size", self.batch_size),
            *("--num-words", self.vocabulary_size, "--max-updates", _NEVER, "--checkpoint-interval", _NEVER),
            *("--decode-and-evaluate", 0, "-o", self._folder / output, *["--use-cpu"] * (not self._on_gpu)),
        ]

    def eole_flags(self, output: str) -> list[object]:
        folder, shape = self._folder, self._shape
        (folder / "words").write_text("".join(f"{word}\t{count}\n" for word, count in self._words))
        model = {
            "architecture": "transformer",
            "layers": shape.layers,
            "hidden_size": shape.width,
            "transformer_ff": shape.inner_width,
            "heads": shape.heads,
            "add_ffnbias": True,
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {"word_vec_size": shape.width, "position_encoding_type": "SinusoidalConcat"},
        }
        training = {
            "model_path": str(folder / output),
            "batch_type": "tokens",
            "batch_size": self.batch_size,
            "normalization": "tokens",
            "dropout": [_DROPOUT],
            "attention_dropout": [_DROPOUT],
            "label_smoothing": 0.1,
            "optim": "adam",
            "learning_rate": 0.0002,
            "max_grad_norm": 0,
            "param_init_method": "xavier_uniform",
            "compute_dtype": "bf16" if self._on_gpu else "fp32",
            "num_workers": 2 * self._on_gpu,
            "bucket_size": 32768,
            "gpu_ranks": [0] * self._on_gpu,
            **dict.fromkeys(("train_steps", "valid_steps", "save_checkpoint_steps"), _NEVER),
        }
        settings = {
            "data": {"corpus": {"path_src": str(folder / "train.en"), "path_tgt": str(folder / "train.de")}},
            "src_vocab": str(folder / "words"),
            "src_vocab_size": self.vocabulary_size + 4,
            "share_vocab": True,
            "seed": 1,
            "model": model,
            "training": training,
        }
        (folder / "eole.yaml").write_text(yaml.safe_dump(settings))
        return [folder / "eole.yaml"]

"""Our training speed, with the presets as they are. A rehearsal shrinks them."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import yaml

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.corpus import Corpus, spelled, text_files
from benchmarks.gpu.meter import measuring
from benchmarks.gpu.tasks import Settings, train_with
from benchmarks.harness import ROOT
from benchmarks.workloads import operations_a_token
from sockeye_like.training.run_state import RunState

_TINY = {
    "num_layers": 1,
    "transformer_model_size": 32,
    "transformer_feed_forward_num_hidden": 64,
    "transformer_attention_heads": 2,
    "global_batch_size": 512,
}
#: Trainers that do not cut an update themselves accumulate it from batches of at most this size.
_PEERS_BATCH = 4096
#: The shape of Llama 3.2 1B, and one for a rehearsal
_LLAMA_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
_LLAMA, _TINY_LLAMA = (128_256, 2048, 8192, 16, 32, 8), (320, 32, 64, 1, 4, 2)


@dataclass(frozen=True)
class Preset:
    name: str
    settings: Settings
    corpus: Corpus

    @classmethod
    def read(cls, name: str, bench: Bench) -> "Preset":
        settings = yaml.safe_load((ROOT / "arguments" / "translation" / f"{name}.yaml").read_text())
        return cls(f"translation/{name}", settings | (_TINY if bench.is_rehearsal else {}), _corpus(bench, 30_000))

    @property
    def shape(self) -> Settings:
        """With the size of the batches. Sockeye has the same names for all."""
        shape = {name: self.settings[name] for name in _TINY}
        whole = shape.pop("global_batch_size")
        size = min(_PEERS_BATCH, whole // 2)
        return shape | {"batch_size": size, "update_interval": whole // size}

    @property
    def operations_a_token(self) -> float:
        layers, width, inner_width, *_ = self.shape.values()
        return operations_a_token(layers, width, inner_width, self.corpus.vocabulary_size)

    def train(self, bench: Bench, **more: Any) -> Path:
        settings = text_files(self.corpus.folder) | (_TINY if bench.is_rehearsal else {}) | more
        folder = bench.new_folder()
        train_with(config=self.name, output=folder, decode_and_evaluate=0, use_cpu=bench.is_rehearsal, **settings)
        return folder


def time_preset(bench: Bench, name: str, execution: str = "trace") -> None:
    preset, is_compiled = Preset.read(name, bench), execution == "compile"
    with (
        measuring(bench, "sockeye_like", preset.name, preset.operations_a_token, execution * is_compiled) as updated,
        _reporting_updates(updated),
        bench.compiling(),
    ):
        preset.train(bench, execution=execution)


def time_lora(bench: Bench) -> None:
    corpus, parent = _corpus(bench, 4000), bench.new_folder()
    embedding, others = _write_language_model(bench, parent, corpus.vocabulary_size)
    positions_a_label = 1 + sum(map(len, corpus.sources)) / sum(map(len, corpus.targets))
    # Frozen weights get no gradient, which leaves four operations of six. Only labels pass the output layer.
    operations = 4 * (others * positions_a_label + embedding)
    settings = text_files(corpus.folder) | {"source_lang": "en", "target_lang": "de", "lora_rank": 16}
    if bench.runs_bfloat16:
        settings["lora_base_dtype"] = "bfloat16"
    with measuring(bench, "sockeye_like", "1B with LoRA", operations) as updated, _reporting_updates(updated):
        train_with(
            config="translation/finetune", finetune=str(parent), output=bench.new_folder(), decode_and_evaluate=0,
            optimized_metric="perplexity", use_cpu=bench.is_rehearsal, **settings,
        )  # fmt: skip


def _corpus(bench: Bench, pairs: int) -> Corpus:
    return Corpus.write(bench.new_folder(), *((300, 300) if bench.is_rehearsal else (pairs,)))


def _reporting_updates(updated: Callable[[float], None]) -> contextlib.AbstractContextManager[Any]:
    advance = RunState.advance

    def reporting(run: RunState) -> Any:
        result = advance(run)
        updated(result.meter.count)
        return result

    return mock.patch.object(RunState, "advance", reporting)


def _write_language_model(bench: Bench, folder: Path, words: int) -> tuple[int, int]:
    """With random weights, and a token for each word. Returns the parameters of its embedding, and all others."""
    import tokenizers
    import transformers

    tokens = ["<unk>", "<s>", "</s>", "English:", "German:", *map(spelled, range(words))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({one: at for at, one in enumerate(tokens)}, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **special).save_pretrained(folder)
    shape: Settings = dict(zip(_LLAMA_FIELDS.split(), _TINY_LLAMA if bench.is_rehearsal else _LLAMA, strict=True))
    with bench.device:
        config = transformers.LlamaConfig(**shape, tie_word_embeddings=True)
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder)
    embedding = network.get_input_embeddings().weight.numel()
    return embedding, network.num_parameters() - embedding

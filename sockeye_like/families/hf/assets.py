"""All of a pretrained model but its weights, and building its network with them. No remote code is run."""

import contextlib
import copy
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from sockeye_like.core.errors import UserError
from sockeye_like.device.memory import is_out_of_memory
from sockeye_like.device.meta import on_meta_unless_needed
from sockeye_like.families.hf.quirks import quirks_of
from sockeye_like.storage.model_dir import ModelDir

#: By whether the model has an encoder
_NETWORKS: dict[bool, tuple[Any, Any]] = {
    True: (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
    False: (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
}
_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class HfAssets:
    name: str
    config: Any
    generation: Any
    tokenizer: Any

    @classmethod
    def read(cls, source: ModelDir) -> "HfAssets":
        folder, name = place_of(source)
        config = read_config(folder, name)
        kinds = config.architectures or [config.model_type]
        if type(config) not in _NETWORKS[config.is_encoder_decoder][1] or any(map(_OTHER_TASK.search, kinds)):
            advice = "Give a translation model, or a language model such as Llama or GPT-2."
            raise UserError(f"{name} is a {kinds[0]}, which does not write text for text. {advice}")
        if not hasattr(config, "vocab_size"):
            raise UserError(f"{name} is a {kinds[0]}, which also takes images or audio. Give its text-only model.")
        generation, tokenizer = read_generation(folder, name, config), read_tokenizer(folder, name)
        if config.is_encoder_decoder and generation.decoder_start_token_id is None:
            generation.decoder_start_token_id = getattr(config, "decoder_start_token_id", tokenizer.pad_token_id)
        return cls(name, config, generation, tokenizer)

    @property
    def positions(self) -> int | None:
        """The most tokens in a row, unless positions are only relative."""
        return getattr(self.config, "max_position_embeddings", None)

    def files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory(prefix="sockeye-like-") as folder, quiet():
            self._save(Path(folder))
            return files_in(Path(folder))

    def load_network(self, source: ModelDir, dtype: torch.dtype, rows: int | None = None) -> Any:
        """Loads weights that transformers has saved. `rows` is the size of a vocabulary that may have been extended."""
        config = self._config_with(rows) if rows else self.config
        return self._filled(source.name, source.foreign_weights(), config, dtype)

    def network_with(self, weights: Mapping[str, Tensor], rows: int, dtype: torch.dtype, origin: Path) -> Any:
        """Builds the network with `weights`. `rows` is the size of a vocabulary that may have been extended."""
        return self._filled(str(origin), None, self._config_with(rows), dtype, state_dict=dict(weights))

    def empty_network(self, dtype: torch.dtype, rows: int | None = None) -> Any:
        """Builds the network with zeros for weights."""
        with quiet(), no_init_weights(), on_meta_unless_needed():
            network = self._classes()[0].from_config(self._config_with(rows) if rows else self.config, dtype=dtype)
        network.tie_weights()
        _untie_t5(network)
        for parameter in network.parameters():
            parameter.detach().zero_()
        return network.eval()

    def _config_with(self, rows: int) -> Any:
        config = copy.deepcopy(self.config)
        for name in ("vocab_size", "decoder_vocab_size") if rows != config.vocab_size else ():
            if hasattr(config, name):
                setattr(config, name, rows)
        return config

    def _save(self, folder: Path) -> None:
        self.config.save_pretrained(folder)
        # Its save_pretrained refuses the unused sampling settings that many published models have.
        self.generation.to_json_file(folder / "generation_config.json")
        self.tokenizer.save_pretrained(folder)

    def _classes(self) -> tuple[Any, Any]:
        """The Auto class, and its table."""
        return _NETWORKS[self.config.is_encoder_decoder]

    def _complete(self, network: Any, missing: Sequence[str]) -> list[str]:
        """Fills in the weights that a published model may lack, and returns the others."""
        return list(missing)

    def _filled(self, name: str, folder: Path | None, config: Any, dtype: torch.dtype, **source: Any) -> Any:
        kind = self._classes()[1][type(config)]
        with loading(name), torch.random.fork_rng(devices=[]):
            network, report = kind.from_pretrained(
                folder, config=config, dtype=dtype, output_loading_info=True, **source
            )
        if missing := self._complete(network, sorted(report["missing_keys"])):
            raise UserError(
                f"{name} is not a whole {kind.__name__}: it lacks {len(missing)} weights, such as "
                f"{', '.join(missing[:_NAMES_SHOWN])}. Give a model that generates text."
            )
        _untie_t5(network)
        return network


def place_of(source: ModelDir) -> tuple[Path, str]:
    """The folder with transformers' small files, and its name for messages."""
    return source.published_folder, source.name if source.is_published else str(source.published_folder)


def read_config(folder: Path, name: str) -> Any:
    _refuse_by_its_config(folder, name)
    with loading(name):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def read_generation(folder: Path, name: str, config: Any) -> Any:
    with loading(name):
        if (folder / "generation_config.json").is_file():
            return transformers.GenerationConfig.from_pretrained(folder)
        return transformers.GenerationConfig.from_model_config(config)


def read_tokenizer(folder: Path, name: str) -> Any:
    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Without its files, transformers makes a tokenizer that has nothing but special tokens.
    if not any((folder / file).is_file() for file in ("tokenizer.json", *tokenizer.vocab_files_names.values())):
        raise UserError(f"{name} has no tokenizer files. Save them beside the model: tokenizer.save_pretrained(...).")
    return tokenizer


def files_in(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences transformers, whose advice is about calls that the user has not made."""
    log = transformers.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
            yield
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns whatever transformers raises while it reads `name` into a `UserError`."""
    with quiet():
        try:
            yield
        except UserError:
            raise
        # Its parsers raise errors of every kind, among them the bare Exception.
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = " ".join(str(error).split())[:300]
            guess = "" if isinstance(error, ImportError | PermissionError) else ", which may be damaged or incomplete"
            raise UserError(f"transformers cannot load {name}{guess}: {cause}") from error


def _untie_t5(network: Any) -> None:
    """T5 1.1, Flan-T5 and mT5 have a separate output matrix, though transformers marks every T5 as tied.

    It notices only from the weights, which a resumed run and FSDP's other workers build the network without.
    """
    config = network.config
    is_untied = quirks_of(config).has_untied_output or not getattr(config, "scale_decoder_outputs", True)
    if is_untied and (output := network.get_output_embeddings()).weight is network.get_input_embeddings().weight:
        output.weight = nn.Parameter(output.weight.detach().clone())


def _refuse_by_its_config(folder: Path, name: str) -> None:
    with loading(name):
        content = json.loads((folder / "config.json").read_bytes())
        kind, is_known = content.get("model_type"), content.get("model_type") in transformers.CONFIG_MAPPING
    if not is_known and "auto_map" in content:
        raise UserError(
            f"{name} ({kind}) needs code from its own repository, which is never run here. Look for a copy of it in an "
            "architecture that transformers has."
        )
    if not is_known:
        raise UserError(
            f"transformers {transformers.__version__} does not know the architecture {kind} of {name}. Upgrade it."
        )
    if content.get("quantization_config"):
        raise UserError(
            f"{name} is quantized. Give the model that it was made from; --dtype int8 quantizes for decoding."
        )

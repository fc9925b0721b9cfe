"""All of a pretrained model but its weights, and building its network with them. No remote code is run."""

import contextlib
import copy
import dataclasses
import json
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.models import Unigram
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from sockeye_like.core.errors import UserError
from sockeye_like.device.memory import is_out_of_memory
from sockeye_like.device.meta import on_meta_unless_needed
from sockeye_like.families.hf.adapters import merged
from sockeye_like.families.hf.quirks import quirks_of
from sockeye_like.storage.model_dir import ModelDir

#: By whether the model has an encoder
_NETWORKS: dict[bool, tuple[Any, Any]] = {
    True: (transformers.AutoModelForSeq2SeqLM, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING),
    False: (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
}
_OTHER_TASK = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")
_NAMES_SHOWN = 3
#: Our key in a configuration that says "tied", though the weights have two matrices
UNTIED = "has_untied_output"


@dataclass(frozen=True)
class HfAssets:
    name: str
    config: Any
    generation: Any
    tokenizer: Any
    #: Whether its files also hold a part for images, which is left out
    is_text_part: bool = field(default=False, kw_only=True)

    @classmethod
    def read(cls, source: ModelDir) -> "HfAssets":
        folder, name = place_of(source)
        config = read_config(folder, name)
        kinds = config.architectures or [config.model_type]
        if type(config) not in _NETWORKS[config.is_encoder_decoder][1] or any(map(_OTHER_TASK.search, kinds)):
            advice = "Give a translation model, or a language model such as Llama or GPT-2."
            raise UserError(f"{name} is a {kinds[0]}, which does not write text for text. {advice}")
        generation, tokenizer = read_generation(folder, name, config), read_tokenizer(source.tokenizer_folder, name)
        if is_text_part := not hasattr(config, "vocab_size"):
            whole, config = config, config.get_text_config()
            if not quirks_of(config).text_prefixes:
                raise UserError(f"{name} is a {kinds[0]}, which also takes images or audio. Give its text-only model.")
            config.dtype = config.dtype or whole.dtype
        if config.is_encoder_decoder and generation.decoder_start_token_id is None:
            generation.decoder_start_token_id = getattr(config, "decoder_start_token_id", tokenizer.pad_token_id)
        return cls(name, config, generation, tokenizer, is_text_part=is_text_part)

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
        if base := source.adapted:
            return self._with_adapter(source, base, dtype, rows)
        config, prefixes = self._config_with(rows) if rows else self.config, self.text_prefixes
        renamed = {"key_mapping": {f"^{re.escape(old)}": new for old, new in prefixes.items()}} if prefixes else {}
        network = self._filled(source.name, source.foreign_weights(), config, dtype, **renamed)
        if prefixes:
            # Otherwise transformers would save it under the old names.
            network._weight_conversions = []
        return network

    @property
    def text_prefixes(self) -> Mapping[str, str]:
        return quirks_of(self.config).text_prefixes if self.is_text_part else {}

    def _with_adapter(self, source: ModelDir, base: ModelDir, dtype: torch.dtype, rows: int | None) -> Any:
        is_text_part = bool(quirks_of(self.config).text_prefixes) and HfAssets.read(base).is_text_part
        assets = dataclasses.replace(self, is_text_part=is_text_part)
        network = assets.load_network(base, dtype)
        with loading(source.name), torch.random.fork_rng(devices=[]):
            if rows and rows != network.config.vocab_size:
                resize(network, rows)
            return merged(network, source.foreign_weights(), assets.text_prefixes)

    def network_with(self, weights: Mapping[str, Tensor], rows: int, dtype: torch.dtype, origin: Path) -> Any:
        """Builds the network with `weights`. `rows` is the size of a vocabulary that may have been extended."""
        return self._filled(str(origin), None, self._config_with(rows), dtype, state_dict=dict(weights))

    def empty_network(self, dtype: torch.dtype, rows: int | None = None) -> Any:
        """Builds the network with zeros for weights."""
        with quiet(), no_init_weights(), on_meta_unless_needed():
            network = self._classes()[0].from_config(self._config_with(rows) if rows else self.config, dtype=dtype)
        network.tie_weights()
        _untie(network)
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
        _untie(network)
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
    is_unigram = tokenizer.is_fast and isinstance((backend := tokenizer.backend_tokenizer).model, Unigram)
    # transformers gives every T5 the unknown id 2, which is MADLAD's end.
    if is_unigram and tokenizer.eos_token_id in backend.encode("\ue000", add_special_tokens=False).ids:
        model = json.loads(backend.to_str())["model"]
        backend.model = Unigram(list(map(tuple, model["vocab"])), tokenizer.unk_token_id, model["byte_fallback"])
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


def resize(network: Any, rows: int) -> None:
    # Resizing ties the two matrices if the configuration says so, as Flan-T5's and mT5's wrongly do.
    network.config.tie_word_embeddings = network.get_output_embeddings().weight is network.get_input_embeddings().weight
    network.resize_token_embeddings(rows, mean_resizing=False)


def is_wrongly_tied(network: Any) -> bool:
    """Whether transformers has found two different matrices where the configuration says that they are one."""
    is_one = network.get_output_embeddings().weight is network.get_input_embeddings().weight
    is_shared = getattr(network.config, "share_encoder_decoder_embeddings", True)
    return bool(network.config.tie_word_embeddings and is_shared and not (is_one or _is_untied(network.config)))


def _is_untied(config: Any) -> bool:
    """T5 1.1, Flan-T5 and mT5 have a separate output matrix, though transformers marks every T5 as tied."""
    is_known = quirks_of(config).has_untied_output or getattr(config, UNTIED, False)
    return is_known or not getattr(config, "scale_decoder_outputs", True)


def _untie(network: Any) -> None:
    """transformers notices only from the weights, which a resumed run and FSDP's other workers do without."""
    if (
        _is_untied(network.config)
        and (output := network.get_output_embeddings()).weight is network.get_input_embeddings().weight
    ):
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

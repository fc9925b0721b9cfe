"""A pretrained text model with its weights, set to one direction: for decoding, and for other programs."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from sentencepiece import sentencepiece_model_pb2

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, model_code
from sockeye_like.families.hf.assets import quiet
from sockeye_like.families.hf.ctranslate2 import write_pretrained_ctranslate2
from sockeye_like.families.hf_text.model import HfTextModel, try_architecture
from sockeye_like.families.hf_text.pretrained import Pretrained, PretrainedConfig
from sockeye_like.families.text.collators import HfCollator
from sockeye_like.storage.model_dir import Export
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizers

logger = logging.getLogger(__name__)

#: Of published generation settings, such as a summarizer's least length, only these hold for our search too.
_KEPT_SETTINGS = ("bos_token_id", "pad_token_id")
#: A logit that float16 can hold
_NEVER = -1e4


def _warn(lines: list[str]) -> None:
    for line in lines:
        logger.warning("%s", line)


@dataclass(frozen=True)
class PretrainedModel:
    """A `LoadedModel`."""

    pretrained: Pretrained
    direction: Direction
    frame: Frame
    config: PretrainedConfig
    tokenizers: Tokenizers
    #: None before `with_weights`
    network: Any = None

    @classmethod
    def read(cls, name: str, languages: LanguageOptions, dtype: str | None) -> "PretrainedModel":
        """A decoder-only model is a language model, unless it is given languages or a prompt, or was tuned with one."""
        pretrained = Pretrained.open(name)
        has_encoder = pretrained.description.config.is_encoder_decoder
        is_asked = languages.prompt or languages.source_lang or languages.target_lang
        pretrained = pretrained.with_prompt(languages, bool(has_encoder or pretrained.text.prompt or is_asked))
        direction = pretrained.direction(languages)
        frame, tokenizers = pretrained.text.frame(direction), pretrained.text.tokenizers(direction)
        config = pretrained.config([frame], pretrained.tuning, direction)
        _warn(pretrained.warnings(direction) + pretrained.dtype_warnings(dtype))
        return cls(pretrained, direction, frame, config, tokenizers)

    def with_weights(self, checkpoint: int | None, dtype: str | None, export: Export | None) -> "PretrainedModel":
        """This may be the description in an `export`, which then has the weights."""
        # A large model may not fit in memory as float32.
        pretrained, number_type = self.pretrained, torch.bfloat16 if dtype == "bfloat16" else torch.float32
        if export and export.kind == "transformers":
            network = pretrained.description.network_in(export.folder, pretrained.rows, number_type)
        else:
            network = pretrained.network(number_type, checkpoint)
        try_architecture(network)
        return dataclasses.replace(self, network=network)

    @property
    def model(self) -> HfTextModel:
        return HfTextModel(self.network)

    @property
    def collator(self) -> HfCollator:
        return HfCollator([self.frame], self.has_encoder)

    @property
    def has_encoder(self) -> bool:
        return bool(self.pretrained.description.config.is_encoder_decoder)

    @property
    def saved_as(self) -> str:
        # Published float16 weights are often of models that overflow in it.
        return "bfloat16" if self.pretrained.description.config.dtype == torch.bfloat16 else "float32"

    @property
    def ctranslate2_positions(self) -> int:
        return max(self.config.shape.capacity) + 1

    def write_ctranslate2(self, folder: Path, dtype: str, for_export: bool) -> None:
        text = self.pretrained.text
        if for_export:
            _warn(self.pretrained.dtype_warnings(dtype))
        if for_export and self.network.config.model_type == "marian":
            # Its padding token has to be banned, which other programs do not know.
            self.network.final_logits_bias[0, self.network.config.pad_token_id] = _NEVER
        write_pretrained_ctranslate2(
            self.network, text.tokenizer, text.tokens, self.frame.before_target[0], folder, dtype
        )
        if for_export:
            self._write_tokenizer(folder)

    def write_transformers(self, folder: Path, dtype: str) -> None:
        """Its generation settings make transformers' greedy output ours."""
        _warn(self.pretrained.dtype_warnings(dtype))
        written, tokens = self._write_tokenizer(folder), self.pretrained.text.tokens[0]
        old_rows = self.pretrained.description.config.vocab_size
        if written.convert_tokens_to_ids(list(tokens[old_rows:])) != list(range(old_rows, len(tokens))):
            raise UserError(
                f"transformers' {type(written).__name__} cannot hold the tokens that --extend-vocab has added. "
                "Use --format ctranslate2, or the model folder itself."
            )
        published, frame = self.pretrained.description.generation, self.frame
        settings = {name: getattr(published, name) for name in _KEPT_SETTINGS}
        forced = frame.before_target[1:]
        banned = [index for index in self.tokenizers.target.vocabulary.banned if index not in forced]
        if self.has_encoder:
            settings |= {
                "decoder_start_token_id": frame.before_target[0],
                "forced_bos_token_id": next(iter(forced), None),
            }
        self.network.generation_config = type(published)(
            **settings,
            eos_token_id=frame.after_target[0],
            suppress_tokens=banned or None,
            max_new_tokens=self.config.shape.max_lengths[1],
        )
        with quiet():
            self.network.to(getattr(torch, dtype)).save_pretrained(folder)

    def usage(self) -> list[str]:
        """What another program must add to each line."""
        text, lines = self.pretrained.text, []
        head, tail = text.prompt.around_source(self.direction) if text.prompt else ("", "")
        if head or tail:
            lines.append(f"Give it each line as {head + '{source}' + tail!r}.")
        codes = set(text.languages.values())
        for side, place, ids in (
            (0, "The source", (*self.frame.before_source, *self.frame.after_source)),
            (1, "The output", self.frame.before_target),
        ):
            lines += [
                f"{place} has the language token {text.tokens[side][one]}."
                for one in ids
                if text.tokens[side][one] in codes
            ]
        return lines

    def _write_tokenizer(self, folder: Path) -> Any:
        text, tokenizer = self.pretrained.text, self.pretrained.text.tokenizer
        new = [text.languages[code] for code in text.new_languages]
        old_rows = self.pretrained.description.config.vocab_size
        own = {}
        if hasattr(tokenizer, "src_lang"):
            own = {
                name: model_code(code or "", text.languages)
                for name, code in zip(("src_lang", "tgt_lang"), self.direction, strict=True)
            }
        return write_tokenizer(tokenizer, text.tokens[0], old_rows, new, own, folder)


def write_tokenizer(
    tokenizer: Any,
    tokens: Sequence[str],
    old_rows: int,
    languages: Sequence[str],
    settings: Mapping[str, Any],
    folder: Path,
) -> Any:
    """`tokens` past `old_rows` are new, and of those `languages` are special. Returns the tokenizer as it loads.

    `settings` go into its configuration. Characters go into the subword model itself. As added tokens they would
    end a word wherever they stand.
    """
    with quiet():
        tokenizer.save_pretrained(folder)
        # Our search's output is not tidied either, and French would lose the space before its question marks.
        _edit(folder / "tokenizer_config.json", clean_up_tokenization_spaces=False)
        if len(tokens) > old_rows:
            if tokenizer.is_fast:
                _extend_tokenizer_json(folder / "tokenizer.json", tokens)
            else:
                _extend_subword_models(tokenizer, tokens, old_rows, folder)
        written = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if languages and tokenizer.is_fast:
            written.add_special_tokens({"extra_special_tokens": list(languages)}, replace_extra_special_tokens=False)
            written.save_pretrained(folder)
        if tokenizer.is_fast or not languages:
            _edit(folder / "tokenizer_config.json", **settings)
    return written


def _edit(path: Path, /, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes, ensure_ascii=False, indent=1), "utf-8")


def _extend_tokenizer_json(path: Path, tokens: Sequence[str]) -> None:
    """Ids run without a gap, so the special tokens and the fillers after the old pieces become pieces too."""
    model = json.loads(path.read_bytes())["model"]
    if model["type"] == "Unigram":
        least = min(score for _, score in model["vocab"])
        model["vocab"] += [[token, least] for token in tokens[len(model["vocab"]) :]]
    else:
        model["vocab"] = {token: index for index, token in enumerate(tokens)}
    _edit(path, model=model)


def _extend_subword_models(tokenizer: Any, tokens: Sequence[str], old_rows: int, folder: Path) -> None:
    for path in (folder / name for key, name in tokenizer.vocab_files_names.items() if "spm" in key):
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
        known, least = {one.piece for one in model.pieces}, min(one.score for one in model.pieces)
        for token in tokens[old_rows:]:
            if len(token) == 1 and token not in known:
                model.pieces.add(piece=token, score=least)
        path.write_bytes(model.SerializeToString())
    # M2M100's tokenizer counts its languages on from the end of this file.
    if not hasattr(tokenizer, "lang_token_to_id"):
        _edit(folder / "vocab.json", **{token: index for index, token in enumerate(tokens)})

"""The family of Hugging Face's text models: decoding with one in one direction, and exporting it."""

import functools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from sentencepiece import sentencepiece_model_pb2

from sockeye_like.core.errors import UserError
from sockeye_like.families.family import LoadOptions, Parent
from sockeye_like.families.hf.adapters import base_of_run, write_adapter
from sockeye_like.families.hf.assets import HfAssets, quiet
from sockeye_like.families.hf.ctranslate2 import write_pretrained_ctranslate2
from sockeye_like.families.hf_text.build import TextFineTuning
from sockeye_like.families.hf_text.model import HfTextModel, try_architecture
from sockeye_like.families.hf_text.spec import HfTextSpec
from sockeye_like.families.text.collators import HfCollator
from sockeye_like.families.text.family import TextBuilder, TextFamily
from sockeye_like.families.text.options import TextSettings
from sockeye_like.storage.model_dir import ModelDir, public_name
from sockeye_like.tokenizers.options import SOURCE_PLACE, LanguageOptions
from sockeye_like.tokenizers.tokenizer import Tokenizers

logger = logging.getLogger(__name__)

#: Of published generation settings, such as a summarizer's least length, only these hold for our search too.
_KEPT_SETTINGS = ("bos_token_id", "pad_token_id")
#: A logit that float16 can hold
_NEVER = -1e4


class HfText(TextFamily):
    """A decoder-only model is a language model, unless it is given languages or a prompt, or was tuned with one."""

    def __init__(self, source: ModelDir, options: LoadOptions) -> None:
        super().__init__(source, options)
        if options.clamp_to_dtype:
            raise UserError("--clamp-to-dtype is only for this program's own models.")
        spec, languages = HfTextSpec.read(source), self.languages
        self.has_encoder = bool(spec.assets.config.is_encoder_decoder)
        is_asked = languages.prompt or languages.system_prompt or languages.source_lang or languages.target_lang
        self._spec = spec = spec.with_prompt(languages, bool(self.has_encoder or spec.text.prompt or is_asked))
        self._direction = direction = spec.direction(languages)
        self.frame, self.tokenizers = spec.text.frame(direction), spec.text.tokenizers(direction)
        self.config = spec.config([self.frame], spec.training, direction)
        self.collator = HfCollator([self.frame], self.has_encoder)
        # Published float16 weights are often of models that overflow in it.
        self.saved_as = "bfloat16" if spec.assets.config.dtype == torch.bfloat16 else "float32"
        dtype = options.dtype or (source.export.dtype if source.export else None)
        _warn(spec.warnings(direction) + spec.dtype_warnings(dtype))

    @classmethod
    def tokenizers_for_corpus(
        cls, parent: ModelDir, languages: LanguageOptions, task: str, extend: bool | None
    ) -> Tokenizers:
        return HfTextSpec.read(parent).for_corpus(languages, task, extend).text.tokenizers(languages.directions[0])

    @classmethod
    def builder(cls, settings: TextSettings, parent: Parent | None) -> TextBuilder:
        assert parent
        run = TextFineTuning(settings, parent)
        return TextBuilder(run.build, run.tokenizers, run.identity)

    def load(self) -> HfTextModel:
        return HfTextModel(self._network)

    @functools.cached_property
    def _network(self) -> Any:
        # A large model may not fit in memory as float32.
        dtype = torch.bfloat16 if self.options.dtype == "bfloat16" else torch.float32
        if self.loads_later:
            return self._spec.assets.empty_network(dtype, self._spec.rows)
        network = self._spec.load_network(dtype, self.options.checkpoint)
        try_architecture(network)
        return network

    def convert(self, folder: Path, dtype: str) -> None:
        text, start = self._spec.text, self.frame.before_target[0]
        write_pretrained_ctranslate2(self._network, text.tokenizer, text.tokens, start, self._ends[0], folder, dtype)

    @property
    def _ends(self) -> list[int]:
        """The likeliest goes first. A base model has a chat template too, but has not learned to end a turn."""
        vocabulary, declared = self.tokenizers.target.vocabulary, self._spec.text.declared_ends
        ends = [vocabulary.special.end, *vocabulary.other_ends]
        return ends if self._spec.training else sorted(ends, key=lambda end: end not in declared)

    def export(self, program: str, folder: Path, dtype: str) -> list[str]:
        _warn(self._spec.dtype_warnings(dtype))
        if program == "transformers":
            self._write_transformers(folder, dtype)
            return self._usage()
        if program == "peft":
            return [*self._write_adapter(folder), *self._usage()]
        if self._spec.quirks.writes_padding:
            self._network.final_logits_bias[0, self._network.config.pad_token_id] = _NEVER
        self.convert(folder, dtype)
        self._write_tokenizer(folder)
        return self._usage()

    def _write_adapter(self, folder: Path) -> list[str]:
        spec, base, grown = self._spec, base_of_run(self.source), dict[str, torch.Tensor]()
        if spec.rows != spec.assets.config.vocab_size:
            grown = {name: tensor for name, tensor in self._network.state_dict().items() if spec.rows in tensor.shape}
        prefixes = HfAssets.read(base).text_prefixes if spec.quirks.text_prefixes else {}
        renamed = {new: old for old, new in prefixes.items() if new}
        write_adapter(self.source, self.options.checkpoint, base, self.has_encoder, grown, renamed, folder)
        self._write_whole_tokenizer(folder)
        resizing = [f"Tuning has added tokens, so first call its resize_token_embeddings({spec.rows})."] * bool(grown)
        return [f"It is an adapter for {public_name(base.name)}.", *resizing]

    def _write_whole_tokenizer(self, folder: Path) -> None:
        written, tokens = self._write_tokenizer(folder), self._spec.text.tokens[0]
        old_rows = self._spec.assets.config.vocab_size
        if written.convert_tokens_to_ids(list(tokens[old_rows:])) != list(range(old_rows, len(tokens))):
            raise UserError(
                f"transformers' {type(written).__name__} cannot hold the tokens that fine-tuning has added. "
                "Use --format ctranslate2 or the model folder itself, or tune with --extend-vocab false."
            )

    def _write_transformers(self, folder: Path, dtype: str) -> None:
        """The generation settings that it writes make transformers' greedy output equal ours."""
        self._write_whole_tokenizer(folder)
        published, frame = self._spec.assets.generation, self.frame
        settings = {name: getattr(published, name) for name in _KEPT_SETTINGS}
        forced = frame.before_target[1:]
        vocabulary = self.tokenizers.target.vocabulary
        banned = [
            index for index in (*vocabulary.banned, *vocabulary.unknown_ids) if index not in (*forced, *self._ends)
        ]
        if self.has_encoder:
            settings |= {
                "decoder_start_token_id": frame.before_target[0],
                "forced_bos_token_id": next(iter(forced), None),
            }
        self._network.generation_config = type(published)(
            **settings,
            eos_token_id=self._ends if self._ends[1:] else frame.after_target[0],
            suppress_tokens=banned or None,
            max_new_tokens=self.config.shape.max_lengths[1],
        )
        with quiet():
            self._network.to(getattr(torch, dtype)).save_pretrained(folder)

    def _usage(self) -> list[str]:
        """What another program must add to each line."""
        text, lines = self._spec.text, []
        if (template := text.prompt_for(self._direction).template) != SOURCE_PLACE:
            lines.append(f"Give it each line as {template!r}.")
        codes = set(text.languages.values())
        for side, place, ids in (
            (0, "The source", (*self.frame.before_source, *self.frame.after_source)),
            (1, "The output", self.frame.before_target),
        ):
            tokens = (text.tokens[side][index] for index in ids)
            lines += [f"{place} has the language token {token}." for token in tokens if token in codes]
        if self._ends[1:]:
            lines.append(f"It ends with any of {[text.tokens[1][index] for index in self._ends]}.")
        return lines

    def _write_tokenizer(self, folder: Path) -> Any:
        text, tokenizer = self._spec.text, self._spec.text.tokenizer
        new = [text.languages[code] for code in text.new_languages]
        old_rows = self._spec.assets.config.vocab_size
        settings = {}
        if hasattr(tokenizer, "src_lang"):
            source, target = (text.code_of(code or "") for code in self._direction)
            settings = {"src_lang": source, "tgt_lang": target}
        return write_tokenizer(tokenizer, text.tokens[0], old_rows, new, settings, folder)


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


def _warn(lines: list[str]) -> None:
    for line in lines:
        logger.warning("%s", line)


def _edit(path: Path, /, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes, ensure_ascii=False, indent=1), "utf-8")


def _extend_tokenizer_json(path: Path, tokens: Sequence[str]) -> None:
    """Ids run without a gap, so the special tokens and the spare rows after the old pieces become pieces too."""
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
        known, least = {entry.piece for entry in model.pieces}, min(entry.score for entry in model.pieces)
        for token in tokens[old_rows:]:
            if len(token) == 1 and token not in known:
                model.pieces.add(piece=token, score=least)
        path.write_bytes(model.SerializeToString())
    # M2M100's tokenizer counts its languages on from the end of this file.
    if not hasattr(tokenizer, "lang_token_to_id"):
        _edit(folder / "vocab.json", **{token: index for index, token in enumerate(tokens)})

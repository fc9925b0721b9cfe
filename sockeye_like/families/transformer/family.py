"""The folder of a text model, ours or Sockeye's: its ``config`` file, and the whole model in memory."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import describe_directions, is_same_direction
from sockeye_like.device.meta import needing_weights, on_meta_unless_needed
from sockeye_like.families.text.collators import NativeCollator
from sockeye_like.families.text.family import TextTraits
from sockeye_like.families.text.options import SELECTION_KINDS
from sockeye_like.families.transformer.ctranslate2 import positions_of, write_ctranslate2
from sockeye_like.families.transformer.model import EncoderDecoder, LengthTask, ModelShape, Prepending
from sockeye_like.nn.embedding import Factor
from sockeye_like.nn.lora import load_whole_weights
from sockeye_like.nn.options import ModelOptions
from sockeye_like.nn.sockeye_weights import in_our_layout
from sockeye_like.storage.model_dir import PRETRAINED, config_bytes, reading_config
from sockeye_like.storage.weights import BEST_NAME, Weights, belonging_to_the_config, params_name
from sockeye_like.tasks.table import task_of
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.splitters import SUBWORD_MODEL_NAME, Subwords
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizers
from sockeye_like.tokenizers.vocabulary import Vocabulary


@dataclass(frozen=True)
class TransformerConfig:
    shape: ModelShape
    #: Whether a subword model lies in the folder
    raw_text: bool
    #: Mean and standard deviation of target length over source length in the training data
    length_ratio: tuple[float, float]
    #: The side whose lines began with a tag in training
    language_tag: str | None = None
    languages: LanguageOptions = LanguageOptions()
    has_paragraphs: bool = False

    @property
    def traits(self) -> TextTraits:
        return TextTraits.of_trained(self.languages.directions, self.has_paragraphs, self.length_ratio[0])

    def to_yaml(self) -> bytes:
        content = {
            "raw_text": self.raw_text,
            "vocabulary_sizes": list(self.shape.vocabulary_sizes),
            "max_seq_len": list(self.shape.max_lengths),
            "length_ratio": {"mean": self.length_ratio[0], "std": self.length_ratio[1]},
            "factors": [list(map(dataclasses.asdict, side)) for side in self.shape.factors],
            "language_tag": self.language_tag,
            "tags": list(self.shape.tags),
            "model": plain_values(self.shape.options),
        }
        if self.languages.source_lang or self.languages.target_lang:
            content["languages"] = {name: plain_values(self.languages)[name] for name in ("source_lang", "target_lang")}
        content |= {"paragraphs": True} if self.has_paragraphs else {}
        content |= {"vocabulary_selection": self.shape.selection} if self.shape.selection else {}
        for name, part in (("length_task", self.shape.length_task), ("prepending", self.shape.prepending)):
            content |= {name: dataclasses.asdict(part)} if part else {}
        return config_bytes("translation" if self.shape.has_source else "lm", content)

    @classmethod
    def read(cls, folder: Path) -> "TransformerConfig":
        task_of(folder, "translate")
        with reading_config(folder) as (content, path):
            if PRETRAINED in content:
                raise UserError(
                    f"{folder} was tuned from a pretrained model, and only this program's own can be used here."
                )
            source_size, target_size = map(int, content["vocabulary_sizes"])
            source_length, target_length = map(int, content["max_seq_len"])
            shape = ModelShape(
                settings_from(ModelOptions, content["model"], str(path)),
                (source_size, target_size),
                (source_length, target_length),
                [[Factor(**one) for one in side] for side in content.get("factors", ((), ()))],
                list(map(str, content.get("tags", ()))),
                selection=SELECTION_KINDS.parse(content.get("vocabulary_selection") or "none"),
                length_task=LengthTask(**own) if (own := content.get("length_task")) else None,
                prepending=Prepending(**own) if (own := content.get("prepending")) else None,
            )
            ratio = float(content["length_ratio"]["mean"]), float(content["length_ratio"]["std"])
            languages = settings_from(LanguageOptions, content.get("languages", {}), str(path))
            tag_side, has_paragraphs = content.get("language_tag"), bool(content.get("paragraphs"))
            return cls(shape, bool(content["raw_text"]), ratio, tag_side, languages, has_paragraphs)

    def read_tokenizers(self, folder: Path) -> Tokenizers:
        shape = self.shape
        tokenizers = Tokenizers.read(folder, self.raw_text, list(map(len, shape.factors)))
        sides = zip(shape.vocabulary_sizes, shape.factors, strict=True)
        sizes = [[words, *(one.vocabulary_size for one in factors)] for words, factors in sides]
        if [list(map(len, side)) for side in tokenizers.vocabularies] != sizes:
            raise UserError(f"The vocabularies in {folder} do not have the sizes that its config states.")
        return tokenizers


@dataclass(frozen=True)
class StoredModel:
    """A `LoadedModel`."""

    #: In float32, on the CPU, in evaluation mode
    model: EncoderDecoder
    config: TransformerConfig
    tokenizers: Tokenizers
    #: The number type of the weight file
    saved_as: str

    @property
    def collator(self) -> NativeCollator:
        return NativeCollator.of(self.tokenizers, bool(self.config.shape.tags))

    @property
    def frame(self) -> Frame:
        """For CTranslate2, which adds the source's end symbol itself."""
        special = self.tokenizers.target.special
        return Frame((), (), (special.start,), (special.end,))

    @property
    def has_encoder(self) -> bool:
        return self.config.shape.has_source

    @property
    def ctranslate2_positions(self) -> int:
        return positions_of(self.config.shape)

    def write_ctranslate2(self, folder: Path, dtype: str, for_export: bool) -> None:
        tokens, target = [side.vocabulary.tokens for side in self.tokenizers], self.tokenizers.target
        write_ctranslate2(self.model, tokens, folder, dtype, target.vocabulary.banned if for_export else ())
        if for_export and isinstance(target.splitter, Subwords):
            (folder / SUBWORD_MODEL_NAME).write_bytes(target.splitter.model)

    def write_transformers(self, folder: Path, dtype: str) -> None:
        raise UserError("--format transformers is for models that were tuned from one of its own. Use ctranslate2.")

    def usage(self) -> list[str]:
        return []

    def check_languages(self, options: LanguageOptions) -> None:
        options.refuse_prompt()
        (wanted,), known = options.directions, self.config.languages.directions
        if not any(is_same_direction(wanted, one) for one in known):
            listed = describe_directions(known)
            raise UserError(f"This model was trained on {listed}. Leave out --source-lang and --target-lang.")

    @classmethod
    def read(
        cls, folder: Path, checkpoint: int | None = None, clamp: bool = False, with_weights: bool = True
    ) -> "StoredModel":
        config = TransformerConfig.read(folder)
        tokenizers = config.read_tokenizers(folder)
        shape = with_token_ids(config.shape, tokenizers)
        config = dataclasses.replace(config, shape=shape)
        if clamp:
            shape = dataclasses.replace(shape, options=dataclasses.replace(shape.options, clamp_to_dtype=True))
        # Building a model draws its first weights; the caller's random stream is left alone.
        with torch.random.fork_rng(devices=[]), needing_weights(with_weights), on_meta_unless_needed():
            model = EncoderDecoder(shape).eval()
        if not with_weights:
            return cls(model, config, tokenizers, "float32")
        path = folder / (BEST_NAME if checkpoint is None else params_name(checkpoint))
        weights = in_our_layout(load_whole_weights(path), shape.options, model.state_dict().keys(), path)
        with belonging_to_the_config(path):
            model.load_state_dict(weights)
        _check_ties(model, weights, path)
        return cls(model, config, tokenizers, str(weights["output.weight"].dtype).removeprefix("torch."))


def with_token_ids(shape: ModelShape, tokenizers: Tokenizers) -> ModelShape:
    """The ids that the model itself looks for."""
    source, tag_id = tokenizers.source, None
    if shape.prepending:
        tag = shape.prepending.tag
        if source.splitter.split(tag) != [tag] or source.vocabulary.lacking([tag]):
            raise UserError(
                f"--end-of-prepending-tag {tag} is no token of the source vocabulary. It must stand between spaces in "
                "the training text, which must be tokenized: --subword would split it."
            )
        (tag_id,) = source.vocabulary.encode([tag])
    return dataclasses.replace(shape, pad_id=source.special.pad, prepending_id=tag_id)


def _check_ties(model: EncoderDecoder, weights: Weights, path: Path) -> None:
    """Loading lets the last of several tied tensors win without a word."""
    for name in weights.keys() & {"source_embedding.weight", "target_embedding.weight"}:
        if not torch.allclose(model.get_parameter(name), weights[name].float(), rtol=0, atol=0, equal_nan=True):
            raise UserError(f"The config ties {name} to another matrix, but in {path} the two differ.")


def read_language_model(folder: str, vocabulary: Vocabulary) -> EncoderDecoder:
    stored = StoredModel.read(Path(folder))
    if stored.config.shape.has_source:
        raise UserError(f"--lm {folder} is a translation model. Give one that was trained with --task lm.")
    if stored.tokenizers.target.vocabulary.tokens != vocabulary.tokens:
        raise UserError(
            f"--lm {folder} has another vocabulary than the model. Train it with the model's vocab.trg.0.json as "
            "--target-vocab, and with its subword.model, if it has one, as --subword-model."
        )
    return stored.model

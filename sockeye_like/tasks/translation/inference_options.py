"""The settings of the commands that use a text model: translate, score and export."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.decoding import EngineOptions, ScoringOptions, SearchOptions
from sockeye_like.config.options import group, option, same_as
from sockeye_like.config.pretrained import LanguageOptions
from sockeye_like.config.runtime import CommandSettings, DeviceOptions, encoding_option
from sockeye_like.config.text import FactorOptions, factor_files

_OUTPUT = "Where to write. By default standard output."


@dataclass(frozen=True, kw_only=True)
class TranslateSettings(CommandSettings):
    description = "Translate text, one line out for each line in."
    unsupported = unsupported.TRANSLATE

    input: str | None = option(None, kinds.INPUT_FILE, "The text to translate. By default standard input.", "-i")
    input_factors: tuple[str, ...] = factor_files(
        "A file for each factor of --input. Without them, tokens are word|factor|...", "-if"
    )
    output: str | None = option(None, kinds.OUTPUT_FILE, _OUTPUT, "-o")
    json_input: bool = option(False, kinds.SWITCH, 'Each line is a JSON object with a "text".')
    output_type: str = option(
        "translation",
        kinds.choice("translation", "score", "translation_with_score", "translation_with_factors", "benchmark", "json"),
        "What each line of the output holds.",
    )
    chunk_size: int | None = option(
        None, kinds.integer(1), "Lines to read and sort together. By default 500 batches, or 1 at batch size 1."
    )
    bucket_width: int = option(10, kinds.integer(0), "Not needed: batches come from sorted lengths.")
    encoding: str = encoding_option()
    model: EngineOptions = group(EngineOptions)
    search: SearchOptions = group(SearchOptions)
    device: DeviceOptions = group(DeviceOptions)

    def own_errors(self) -> Iterator[str]:
        if self.input_factors and (self.json_input or not self.input):
            yield '--input-factors needs a plain --input. Elsewhere write word|factor, or in JSON give "factors".'

    def own_notes(self) -> Iterator[str]:
        yield from super().own_notes()
        if self.changed("bucket_width"):
            yield "--bucket-width: not needed, since batches come from sorted lengths."
        if self.search.nbest_size > 1 and self.output_type != "json":
            yield "The output is JSON, since only that can hold an n-best list."


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(CommandSettings):
    description = "Score given translations, one line out for each pair in."
    unsupported = unsupported.SCORE

    model: str = option(
        "", kinds.INPUT_FOLDER, "A model folder of ours or Sockeye's, or a Hugging Face name or folder.", "-m",
        required=True,
    )  # fmt: skip
    checkpoint: int | None = option(None, kinds.integer(0), "The checkpoint to use in place of the best.", "-c")
    source: str | None = option(None, kinds.INPUT_FILE, "The inputs, unless the model is a language model.", "-s")
    target: str = option("", kinds.INPUT_FILE, "Their translations, line for line.", "-t", required=True)
    source_factors: tuple[str, ...] = same_as(FactorOptions, "source_factors")
    target_factors: tuple[str, ...] = same_as(FactorOptions, "target_factors")
    output: str | None = option(None, kinds.OUTPUT_FILE, _OUTPUT, "-o")
    output_type: str = option("score", kinds.choice("score", "pair_with_score"), "What each line of the output holds.")
    score_type: str = option(
        "neglogprob", kinds.choice("neglogprob", "logprob"), "neglogprob is translate's cost; logprob is its negative."
    )
    dtype: str | None = same_as(EngineOptions, "dtype")
    encoding: str = encoding_option()
    languages: LanguageOptions = group(LanguageOptions)
    scoring: ScoringOptions = group(ScoringOptions)
    device: DeviceOptions = group(DeviceOptions)

    def own_errors(self) -> Iterator[str]:
        return self.languages.decoding_errors()


@dataclass(frozen=True, kw_only=True)
class ExportSettings(CommandSettings):
    description = "Write a model for CTranslate2 or for transformers, with its tokenizer."

    model: str = same_as(ScoreSettings, "model")
    checkpoint: int | None = same_as(ScoreSettings, "checkpoint")
    output: str = option("", kinds.FOLDER, "The folder to write. It must be new or empty.", "-o", required=True)
    format: str = option(
        "ctranslate2",
        kinds.choice("ctranslate2", "transformers"),
        "The program that is to load it. transformers takes only models that were tuned from its own.",
    )
    dtype: str = option(
        "float32",
        kinds.choice("float32", "float16", "bfloat16", "int8"),
        "Number type of the weights. int8 quantizes them, for CTranslate2.",
    )
    languages: LanguageOptions = group(LanguageOptions)

    def own_errors(self) -> Iterator[str]:
        yield from self.languages.decoding_errors()
        if (self.format, self.dtype) == ("transformers", "int8"):
            yield "--dtype int8 needs --format ctranslate2."

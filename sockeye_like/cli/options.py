"""The settings of the commands, except those of train, prepare_data, evaluate, rerank and serve."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.compat import flags as sockeye_flags
from sockeye_like.config import kinds
from sockeye_like.config.command import CommandSettings, encoding_option
from sockeye_like.config.options import flag, group, option, same_as
from sockeye_like.core.metric_names import HIGHER_IS_BETTER
from sockeye_like.data.text.options import CorpusOptions, FactorOptions, factor_files
from sockeye_like.device.options import DeviceOptions
from sockeye_like.inference.options import EngineOptions, ScoringOptions, SearchOptions
from sockeye_like.storage.model_dir import PROGRAMS
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.training.options import CheckpointOptions

_OUTPUT = "Where to write. By default standard output."
_TEXT = ("source", "target", "corpus", "columns")
#: For each action: the settings that it needs, and the others that it takes
_ACTIONS = {
    "create": (("output",), ("input", "k", *_TEXT)),
    "create-block": (("input", "output"), ()),
    "inspect": (("lexicon",), ("k",)),
}


@dataclass(frozen=True, kw_only=True)
class AverageSettings(CommandSettings):
    description = "Average checkpoints, ours or Sockeye's."
    positional = "inputs"

    inputs: tuple[str, ...] = option(
        (), kinds.several(kinds.PATH), "A model folder to choose checkpoints from, or weight files.", required=True
    )
    output: str = option("", kinds.OUTPUT_FILE, "The file to write, such as MODEL/params.best.", "-o", required=True)
    n: int = option(4, kinds.integer(1), "How many checkpoints of a folder to average.", "-n")
    metric: str = option("perplexity", kinds.choice(*HIGHER_IS_BETTER), "The metric that ranks them.")
    strategy: str = same_as(CheckpointOptions, "cache_strategy", requires=None)


@dataclass(frozen=True, kw_only=True)
class VocabSettings(CommandSettings):
    description = "Build one vocabulary from tokenized text, for train --source-vocab and --target-vocab."
    unsupported = sockeye_flags.VOCAB

    inputs: tuple[str, ...] = option((), kinds.several(kinds.INPUT_FILE), "The text files.", "-i", required=True)
    output: str = option("", kinds.OUTPUT_FILE, "The JSON file to write.", "-o", required=True)
    num_words: tuple[int, int] = same_as(CorpusOptions, "num_words")
    word_min_count: tuple[int, int] = same_as(CorpusOptions, "word_min_count")
    pad_vocab_to_multiple_of: int = same_as(CorpusOptions, "pad_vocab_to_multiple_of")
    shared_vocab: bool = option(False, kinds.SWITCH, "Not needed: all inputs share the vocabulary.")
    max_processes: int = option(1, kinds.integer(1), "Files to count at once.")
    encoding: str = encoding_option()

    def extra_errors(self) -> Iterator[str]:
        if len(set(self.num_words)) > 1 or len(set(self.word_min_count)) > 1:
            yield "--num-words and --word-min-count take one value here, since there is one vocabulary."

    def extra_notes(self) -> Iterator[str]:
        yield from super().extra_notes()
        yield from self.without_effect("here, where all inputs share the vocabulary anyway", "shared_vocab")


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings(CommandSettings):
    description = "Change the number type of a model's params.best, and keep the old file as params.best.TYPE."

    model: str = option("", kinds.INPUT_FOLDER, "A model folder of ours or Sockeye's.", "-m", required=True)
    dtype: str = option(
        "float16",
        kinds.choice("float32", "float16", "bfloat16"),
        "The new type. For int8, use translate --dtype or export --dtype.",
    )


@dataclass(frozen=True, kw_only=True)
class TranslateSettings(CommandSettings):
    description = "Translate text, one line out for each line in."
    unsupported = sockeye_flags.TRANSLATE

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
        None, kinds.integer(1), "Lines to read and sort together. By default 32 batches, or 1 at batch size 1."
    )
    bucket_width: int = option(10, kinds.integer(0), "Not needed: batches come from sorted lengths.")
    encoding: str = encoding_option()
    model: EngineOptions = group(EngineOptions)
    search: SearchOptions = group(SearchOptions)
    device: DeviceOptions = group(DeviceOptions)

    def extra_errors(self) -> Iterator[str]:
        if self.input_factors and (self.json_input or not self.input):
            yield '--input-factors needs a plain --input. Elsewhere write word|factor, or in JSON give "factors".'
        if len(self.model.restrict_lexicon) > 1 and not self.json_input:
            yield 'Several lexicons need --json-input, where each line names its "restrict_lexicon".'

    def extra_notes(self) -> Iterator[str]:
        yield from super().extra_notes()
        if self.changed("bucket_width"):
            yield "--bucket-width: not needed, since batches come from sorted lengths."
        if self.search.nbest_size > 1 and self.output_type != "json":
            yield "The output is JSON, since only that can hold an n-best list."


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(CommandSettings):
    description = "Score given translations, one line out for each pair in."
    unsupported = sockeye_flags.SCORE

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
    end_of_prepending_tag: str | None = option(None, kinds.NAME, "Not needed: the model knows its own.")
    encoding: str = encoding_option()
    languages: LanguageOptions = group(LanguageOptions)
    scoring: ScoringOptions = group(ScoringOptions)
    device: DeviceOptions = group(DeviceOptions)

    def extra_errors(self) -> Iterator[str]:
        return self.languages.decoding_errors()

    def extra_notes(self) -> Iterator[str]:
        yield from super().extra_notes()
        yield from self.without_effect("here, since the model knows its own", "end_of_prepending_tag")


@dataclass(frozen=True, kw_only=True)
class ExportSettings(CommandSettings):
    description = "Write a model to ship, with its tokenizer and a model card. translate, transcribe and serve take it."

    model: str = same_as(ScoreSettings, "model")
    checkpoint: int | None = same_as(ScoreSettings, "checkpoint")
    output: str = option("", kinds.FOLDER, "The folder to write. It must be new or empty.", "-o", required=True)
    format: str = option(
        "ctranslate2",
        kinds.choice(*PROGRAMS),
        "The program that is to load it. transformers takes only models that were tuned from its own. peft is the "
        "LoRA adapter alone. native is a "
        "model folder of ours, without what only training needs.",
    )
    dtype: str = option(
        "float32",
        kinds.choice("float32", "float16", "bfloat16", "int8"),
        "Number type of the weights. int8 quantizes them, for CTranslate2.",
    )
    restrict_lexicon: str | None = option(
        None, kinds.INPUT_FILE, "Add this shortlist. translate then uses it, and CTranslate2 with use_vmap=True."
    )
    restrict_lexicon_topk: int | None = same_as(EngineOptions, "restrict_lexicon_topk")
    languages: LanguageOptions = group(LanguageOptions)

    def extra_errors(self) -> Iterator[str]:
        yield from self.languages.decoding_errors()
        if self.format != "ctranslate2" and self.dtype == "int8":
            yield "--dtype int8 needs --format ctranslate2. translate --dtype int8 quantizes any model as it loads it."
        if self.format == "peft" and self.dtype != "float32":
            yield "--format peft keeps an adapter in float32. Leave out --dtype."
        if self.format in ("transformers", "peft") and self.restrict_lexicon:
            yield "--restrict-lexicon needs --format ctranslate2 or native."


@dataclass(frozen=True, kw_only=True)
class LexiconSettings(CommandSettings):
    description = "Make a shortlist or a blocklist for translate --restrict-lexicon, or look into one."
    positional = "action"

    action: tuple[str, ...] = option(
        (),
        kinds.several(kinds.choice(*_ACTIONS)),
        "create makes a shortlist and create-block a blocklist. inspect shows what lines of standard input may use.",
        required=True,
    )
    model: str = same_as(ScoreSettings, "model")
    input: str | None = option(
        None, kinds.INPUT_FILE, "For create, a table from fast_align -p. For create-block, the tokens to block.", "-i"
    )
    source: tuple[str, ...] = same_as(CorpusOptions, "source", help="In place of --input: text to learn from.")
    target: tuple[str, ...] = same_as(CorpusOptions, "target", help="Its translation, line for line.")
    corpus: tuple[str, ...] = same_as(CorpusOptions, "corpus", requires=None)
    columns: tuple[str, ...] = same_as(CorpusOptions, "columns")
    k: int = option(200, kinds.integer(1), "Translations to keep for each source token.", "-k")
    output: str | None = option(None, kinds.OUTPUT_FILE, "The file to write.", "-o")
    lexicon: str | None = option(None, kinds.INPUT_FILE, "The file to inspect.", "-l")
    encoding: str = encoding_option()
    languages: LanguageOptions = group(LanguageOptions)

    def extra_errors(self) -> Iterator[str]:
        yield from self.languages.decoding_errors()
        if len(self.action) > 1:
            yield "Give one action."
        for action in self.action[:1]:
            needed, optional = _ACTIONS[action]
            yield from (f"{action} needs {flag(name)}." for name in needed if not getattr(self, name))
            others = [name for name in ("input", "output", "lexicon", "k", *_TEXT) if name not in needed + optional]
            if flags := self.changed(*others):
                yield f"{action} takes no {' or '.join(flags)}."
        if self.action == ("create",) and bool(self.input) == bool(self.source or self.target or self.corpus):
            yield "create needs either an aligner's table as --input, or text: --source and --target, or --corpus."
        if len(self.source) != len(self.target):
            yield "--source and --target need as many files, one for each corpus."


@dataclass(frozen=True, kw_only=True)
class EmbeddingsSettings(CommandSettings):
    description = "Show the nearest neighbors of each token of standard input, among a model's embeddings."

    model: str = option("", kinds.INPUT_FOLDER, "A text model of our own or of Sockeye's.", "-m", required=True)
    checkpoint: int | None = same_as(ScoreSettings, "checkpoint")
    side: str = option("", kinds.choice("source", "target"), "Whose embeddings to use.", "-s", required=True)
    norm: bool = option(False, kinds.SWITCH, "Compare by cosine, and not by dot product.", "-n")
    k: int = option(5, kinds.integer(1), "Neighbors to show.", "-k")
    gamma: float = option(1.0, kinds.POSITIVE, "The temperature of the softmax over all similarities.", "-g")
    encoding: str = encoding_option()

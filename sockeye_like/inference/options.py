"""Settings for using a trained model."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from sockeye_like.config import kinds
from sockeye_like.config.command import CommandSettings
from sockeye_like.config.options import Options, group, having, not_having, not_using, option, strictly, using
from sockeye_like.core.protocols import Metric, ModifyModel
from sockeye_like.data.options import BatchOptions
from sockeye_like.device.options import DeviceOptions
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.tokenizers.options import LanguageOptions

_SAMPLING = having("--sample", lambda search: search.sample is not None, "sample")
_GREEDY_OR_BEAM = "--greedy keeps one hypothesis, but --beam-size asks for more. Leave one of them out."
_GREEDY_OR_SAMPLE = "--greedy and --sample exclude each other. For one sample a line, use --sample --beam-size 1."
_NOT_GREEDY = not_having("--greedy", lambda search: search.greedy and search.beam_size > 1, "greedy")
_NO_BEAM = not_having("a beam", lambda search: search.beam_size > 1 and search.changed("beam_size"), "beam_size")
_NO_SAMPLING = not_having("--sample", _SAMPLING.is_present, "sample")


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options):
    """Model."""

    models: tuple[str, ...] = option(
        (),
        kinds.several(kinds.INPUT_FOLDER),
        "The model: a folder of ours or Sockeye's, or a Hugging Face name or folder. Several make an ensemble.",
        "-m",
        required=True,
    )
    checkpoints: tuple[int, ...] = option(
        (), kinds.several(kinds.integer(0)), "For each model, the checkpoint to use in place of the best.", "-c"
    )
    ensemble_mode: str = option(
        "linear", kinds.choice("linear", "log_linear"), "Average the models' probabilities, or their logarithms.",
        requires=not_having("one model", lambda engine: len(engine.models) == 1),
    )  # fmt: skip
    dtype: str | None = option(
        None,
        kinds.choice("float32", "float16", "bfloat16", "int8"),
        "Number type to compute in. By default float32 on a CPU, and on a GPU as saved or published.",
    )
    clamp_to_dtype: bool = option(False, kinds.SWITCH, "Clip the output of each sublayer to its type's finite range.")
    engine: str = option("torch", kinds.choice("torch", "ctranslate2"), "The inference engine.")
    lm: str | None = option(None, kinds.INPUT_FOLDER, "Shallow fusion with this language model.")
    lm_weight: float = option(
        0.2, kinds.NOT_NEGATIVE, "The weight of its log-probabilities.", requires=strictly(using("lm"), gives_way=False)
    )
    restrict_lexicon: tuple[str, ...] = option(
        (),
        kinds.several(kinds.Kind(kinds.PATH.parse, "[NAME:]FILE")),
        'A shortlist or blocklist from the lexicon command. Of several, each JSON line names its "restrict_lexicon".',
    )
    #: Only from Python
    modify_model: ModifyModel | None = field(default=None, compare=False, repr=False)
    restrict_lexicon_topk: int | None = option(
        None, kinds.integer(1), "Use only this many translations of each token. By default all that the file has.",
        requires=using("restrict_lexicon"),
    )  # fmt: skip
    languages: LanguageOptions = group(LanguageOptions)

    @property
    def lexicons(self) -> dict[str, str]:
        """The paths of the lexicons by name. A lexicon without a name goes by its path."""
        split = [(entry,) if os.path.exists(entry) else entry.split(":", 1) for entry in self.restrict_lexicon]
        return {parts[0]: os.path.expanduser(parts[-1]) for parts in split}

    def extra_errors(self) -> Iterator[str]:
        yield from self.languages.decoding_errors()
        if self.lm and self.engine == "ctranslate2":
            yield "--engine ctranslate2 cannot use --lm. Use the torch engine."
        if self.checkpoints and len(self.checkpoints) != len(self.models):
            yield "--checkpoints needs one number for each of the --models. A folder may be named several times."
        if len(self.lexicons) < len(self.restrict_lexicon):
            yield "--restrict-lexicon has the same name twice."
        if self.engine == "ctranslate2" and len(self.restrict_lexicon) > 1:
            yield "--engine ctranslate2 takes one --restrict-lexicon. Use the torch engine."
        if self.engine == "ctranslate2" and (len(self.models) > 1 or self.clamp_to_dtype):
            yield "--engine ctranslate2 has neither ensembles nor --clamp-to-dtype. Use the torch engine."


@dataclass(frozen=True, kw_only=True)
class PenaltyOptions(Options):
    """Length and brevity penalties."""

    length_penalty_alpha: float = option(
        1.0, kinds.NOT_NEGATIVE, "Costs are divided by ((beta + length) / (beta + 1)) ^ alpha."
    )
    length_penalty_beta: float = option(0.0, kinds.NOT_NEGATIVE, "See --length-penalty-alpha.")
    brevity_penalty_type: str = option(
        "none",
        kinds.choice("none", "learned", "constant"),
        "Add a cost to outputs that are shorter than a fixed ratio of the input, or than train --length-task predicts.",
    )
    brevity_penalty_weight: float = option(
        1.0, kinds.NOT_NEGATIVE, "Strength of the brevity penalty.",
        requires=using("brevity_penalty_type", "learned", "constant"),
    )  # fmt: skip
    brevity_penalty_constant_length_ratio: float = option(
        0.0, kinds.NOT_NEGATIVE, "That ratio; 0 takes the mean of the training data.",
        requires=using("brevity_penalty_type", "constant"),
    )  # fmt: skip

    @property
    def is_learned(self) -> bool:
        return self.brevity_penalty_type == "learned"


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """Paragraphs, placeholders and terms."""

    split_sentences: bool | None = option(
        None, kinds.SWITCH, "Translate a line sentence by sentence. By default on for raw-text models of sentences."
    )
    protect: bool | None = option(
        None,
        kinds.SWITCH,
        "Keep placeholders, URLs, codes, emoji, tags and capitals. By default on for raw-text models.",
    )
    protect_pattern: tuple[str, ...] = option(
        (), kinds.several(kinds.PATTERN), "Also keep whatever these regular expressions match.",
        requires=strictly(not_using("protect", False), gives_way=False),
    )  # fmt: skip
    retry: bool | None = option(
        None, kinds.SWITCH, "Translate a sentence again if it fails a check. By default on for raw-text models."
    )
    glossary: str | None = option(
        None, kinds.INPUT_FILE, "Terms and their translations: TSV, CSV, .xlsx, TBX or any corpus format."
    )


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Options):
    """Search."""

    greedy: bool = option(
        False, kinds.SWITCH, "Take the likeliest token at each step, as a beam of 1 does.", "-g",
        requires=[strictly(_NO_BEAM, _GREEDY_OR_BEAM), strictly(_NO_SAMPLING, _GREEDY_OR_SAMPLE)],
    )  # fmt: skip
    beam_size: int = option(
        5, kinds.integer(1), "Hypotheses to keep at each step, or samples to draw.", "-b",
        requires=[strictly(_NOT_GREEDY, _GREEDY_OR_BEAM), _NOT_GREEDY, not_using("mbr")],
    )  # fmt: skip
    nbest_size: int = option(1, kinds.integer(1), "Translations to give for each line. Above 1, the output is JSON.")
    beam_search_stop: str = option(
        "all", kinds.choice("all", "first"), "Search until no hypothesis can win, or until --nbest-size have ended."
    )
    batch_size: int | None = option(
        None, kinds.integer(1), "Sentences to decode at once. By default as many as are fastest and fit in memory."
    )
    sample: int | None = option(
        None,
        kinds.optional(kinds.integer(0), 0),
        "Sample tokens, from the N likeliest (top-k) if N is given. The best of --beam-size samples is kept.",
        requires=strictly(not_using("greedy"), _GREEDY_OR_SAMPLE),
    )
    temperature: float = option(
        1.0, kinds.real("at least 1e-30", lambda value: value >= 1e-30), "Sampling divides log-probabilities by this.",
        requires=strictly(_SAMPLING),
    )  # fmt: skip
    top_p: float = option(
        1.0,
        kinds.POSITIVE_SHARE,
        "Nucleus sampling: draw from the fewest likeliest tokens that hold this much probability.",
        requires=strictly(_SAMPLING),
    )
    mbr: int | None = option(
        None,
        kinds.integer(2, 1024),
        "Minimum Bayes risk decoding: draw this many samples, and take the one that is most like the others by chrF.",
        requires=[strictly(not_using("greedy")), strictly(_NO_SAMPLING)],
    )
    #: Only from Python: it takes the place of chrF.
    mbr_metric: Metric | None = field(default=None, compare=False, repr=False)
    seed: int | None = option(
        None, kinds.integer(0), "Makes sampling reproducible, whatever the batch size. With --mbr, 0 by default.",
        requires=having("--sample or --mbr", lambda search: search.sample is not None or search.mbr),
    )  # fmt: skip
    max_input_length: int | None = option(
        None, kinds.integer(1), "Translate longer inputs in pieces. By default, and at most, the model's limit."
    )
    max_output_length: int | None = option(
        None, kinds.integer(1), "The most tokens to produce. By default it follows from the input's length."
    )
    max_output_length_num_stds: int = option(
        2,
        kinds.integer(),
        "The output may be this many standard deviations longer than is usual; a negative number allows twice "
        "the input.",
        requires=not_using("max_output_length"),
    )
    prevent_unk: bool | None = option(
        None, kinds.SWITCH, "Never produce the unknown symbol. By default on, unless --strip-unknown-words is given."
    )
    strip_unknown_words: bool = option(False, kinds.SWITCH, "Delete the unknown symbol from the output.")
    skip_nvs: bool = option(False, kinds.SWITCH, "Use the whole vocabulary, though the model has vocabulary selection.")
    nvs_thresh: float = option(
        0.5, kinds.FRACTION, "Vocabulary selection keeps the tokens above this probability. Higher is faster.",
        requires=not_using("skip_nvs"),
    )  # fmt: skip
    penalties: PenaltyOptions = group(PenaltyOptions)
    text: TextOptions = group(TextOptions)

    def extra_errors(self) -> Iterator[str]:
        if self.nbest_size > self.hypotheses:
            yield f"--nbest-size {self.nbest_size} needs a{'n --mbr' if self.mbr else ' --beam-size'} of at least that."

    @property
    def hypotheses(self) -> int:
        return 1 if self.greedy else self.mbr or self.beam_size


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(Options):
    """Scoring."""

    max_seq_len: tuple[int | None, int | None] = option(
        (None, None), kinds.pair(kinds.integer(1)), "Score only this many tokens of a longer line, with a warning."
    )
    batches: BatchOptions = group(BatchOptions, batch_size=56, batch_type="sentence")
    penalties: PenaltyOptions = group(PenaltyOptions)


@dataclass(frozen=True, kw_only=True)
class TranscribeSettings(CommandSettings):
    description = "Turn speech into text, one line for each recording."
    positional = "audio"

    audio: tuple[str, ...] = option(
        (),
        kinds.several(kinds.PATH),
        "Audio or video files, folders of them, or - for standard input. In place of --input.",
    )
    model: str = option(
        "", kinds.INPUT_FOLDER, "A model folder, or a Hugging Face name or folder.", "-m", required=True
    )
    checkpoint: int | None = option(None, kinds.integer(0), "The checkpoint to use in place of the best.", "-c")
    input: str | None = option(None, kinds.FILE_OR_FOLDER, "A manifest, or a corpus's folder; it needs no text.", "-i")
    output: str | None = option(
        None,
        kinds.OUTPUT_FILE,
        "Where to write. By default standard output. Subtitles for several files go into a folder.",
        "-o",
    )
    output_type: str = option(
        "text",
        kinds.choice("text", "json", "srt", "vtt"),
        "json adds the id, the score, and word timestamps with confidences. srt and vtt are subtitles. "
        "With --align the default is json.",
    )
    posteriors: str | None = option(
        None, kinds.OUTPUT_FILE, "Also write CTC's log-posteriors, as a Kaldi archive for another decoder."
    )
    streaming: bool = option(
        False,
        kinds.SWITCH,
        "Decode as the audio arrives, and show partial results on a terminal. Without files, read standard input: "
        "raw 16-bit little-endian samples of one channel.",
    )
    sample_rate: int | None = option(None, kinds.integer(2000, 10**6), "Of those samples. By default the model's.")
    search: RecognitionOptions = group(RecognitionOptions)
    device: DeviceOptions = group(DeviceOptions)

    @property
    def output_type_in_use(self) -> str:
        return "json" if self.search.align and not self.given("output_type") else self.output_type

    def extra_errors(self) -> Iterator[str]:
        if self.streaming and self.search.align:
            yield "--align needs the whole recording, so it excludes --streaming."
        if self.search.channel and not (self.audio or self.input):
            yield "--channel: raw samples on standard input have one channel."
        given = bool(self.audio) + bool(self.input)
        if given > 1 or not (given or self.streaming):
            yield "Give either audio files, or a manifest with --input, or --streaming alone for standard input."
        for path in self.audio:
            is_table = path.lower().endswith((".tsv", ".csv", ".xlsx", ".jsonl"))
            if is_table or os.path.isfile(os.path.join(path, "wav.scp")):
                yield f"{path} is no audio file. A manifest or a Kaldi folder goes after --input; else name the files."
        if given and self.sample_rate:
            yield "--sample-rate is for raw samples on standard input. A file tells its own."
        if self.posteriors and self.output and os.path.realpath(self.posteriors) == os.path.realpath(self.output):
            yield "--posteriors and --output name one file."

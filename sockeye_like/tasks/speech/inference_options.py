"""The settings of the transcribe command."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Options, group, option, same_as
from sockeye_like.config.runtime import CommandSettings, DeviceOptions, encoding_option
from sockeye_like.config.speech import RecordingOptions
from sockeye_like.core.errors import UserError


@dataclass(frozen=True, kw_only=True)
class RecognitionOptions(Options):
    """Search."""

    beam_size: int | None = option(
        None,
        kinds.integer(1),
        "Hypotheses to keep; 1 is greedy. By default 5, or 20 with an ARPA --lm or --lexicon.",
        "-b",
    )
    ctc_weight: float | None = option(
        None,
        kinds.real("from 0 to 1", lambda share: 0 <= share <= 1),
        "CTC's share of the score in a model that was trained with one. By default 0.5 beside attention, and 0.7 in a "
        "transducer's beam search. With 1, CTC decodes alone.",
    )
    batch_size: int = option(16, kinds.integer(1), "Recordings, or pieces or chunks of one, to encode at once.")
    max_piece_seconds: float | None = option(
        None,
        kinds.real("at least 0.5", lambda seconds: seconds >= 0.5),
        "Cut longer recordings at their quietest places. By default a quarter more than the longest in training; 30 "
        "for Whisper and 20 for wav2vec2.",
    )
    lm: str | None = option(
        None,
        kinds.FILE_OR_FOLDER,
        "An n-gram language model in ARPA format for CTC, or the folder of a language model for attention.",
    )
    lm_weight: float = option(0.5, kinds.NOT_NEGATIVE, "The weight of its natural log-probabilities.")
    word_bonus: float = option(0.0, kinds.real(), "Word insertion bonus: what each word adds to the score.")
    unknown_word_penalty: float = option(10.0, kinds.NOT_NEGATIVE, "What a word outside --lm costs on top of <unk>.")
    lexicon: str | None = option(
        None, kinds.INPUT_FILE, "Allow only these words: on each line a word and its output units, or a word alone."
    )
    label_lm_weight: float | None = option(
        None, kinds.NOT_NEGATIVE, "The weight of a CTC-CRF model's own n-gram of labels. By default 1, or 0 with --lm."
    )
    source_lang: str | None = option(
        None,
        kinds.NAME,
        "For Whisper: the spoken language. By default the one it was tuned on, or else it is detected.",
    )
    align: bool = option(
        False,
        kinds.SWITCH,
        "Forced alignment: find the times of a known transcript. That is the manifest's text, or a .txt file that is "
        "named with the audio or lies beside it.",
    )
    channel: int | None = same_as(RecordingOptions, "channel")
    encoding: str = encoding_option()

    def refuse_language(self) -> None:
        if self.source_lang:
            raise UserError("This speech model takes no --source-lang. Only Whisper is told the language.")

    @property
    def arpa(self) -> str | None:
        return None if self.lm and os.path.isdir(self.lm) else self.lm

    @property
    def beam(self) -> int:
        return self.beam_size or (20 if self.arpa or self.lexicon else 5)

    @property
    def scores_words(self) -> bool:
        return bool(self.arpa or self.lexicon or self.word_bonus)

    def own_errors(self) -> Iterator[str]:
        if not self.lm and (flags := self.changed("lm_weight", "unknown_word_penalty")):
            yield f"--lm is needed for {' and '.join(flags)}."
        searching = "beam_size", "ctc_weight", "lm", "word_bonus", "lexicon", "label_lm_weight"
        if self.align and (flags := self.changed(*searching)):
            yield f"--align searches for no words, so it takes no {' or '.join(flags)}."
        if self.lexicon and self.changed("unknown_word_penalty"):
            yield "--unknown-word-penalty is for words outside a vocabulary, which --lexicon forbids."

    def own_notes(self) -> Iterator[str]:
        if self.lm and not self.arpa:
            yield from self.without_effect("without an ARPA --lm", "unknown_word_penalty")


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

    def own_errors(self) -> Iterator[str]:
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

"""The settings for decoding with a speech model."""

import os
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.command import encoding_option
from sockeye_like.config.options import Options, not_having, not_using, option, same_as, strictly, using
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.options import RecordingOptions

_NOT_ALIGNING = strictly(not_using("align"), "--align searches for no words, so it takes no {flags}.", gives_way=False)
_LANGUAGE_MODEL = strictly(using("lm"), gives_way=False)


@dataclass(frozen=True, kw_only=True)
class RecognitionOptions(Options):
    """Search."""

    beam_size: int | None = option(
        None,
        kinds.integer(1),
        "Hypotheses to keep; 1 is greedy. By default 5, or 20 with an ARPA --lm or --lexicon.",
        "-b",
        requires=_NOT_ALIGNING,
    )
    ctc_weight: float | None = option(
        None,
        kinds.SHARE,
        "CTC's share of the score in a model that was trained with one. By default 0.5 beside attention, and 0.7 in a "
        "transducer's beam search. With 1, CTC decodes alone.",
        requires=_NOT_ALIGNING,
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
        requires=_NOT_ALIGNING,
    )
    lm_weight: float = option(
        0.5, kinds.NOT_NEGATIVE, "The weight of its natural log-probabilities.", requires=_LANGUAGE_MODEL
    )
    word_bonus: float = option(
        0.0, kinds.real(), "Word insertion bonus: what each word adds to the score.", requires=_NOT_ALIGNING
    )
    unknown_word_penalty: float = option(
        10.0,
        kinds.NOT_NEGATIVE,
        "What a word outside --lm costs on top of <unk>.",
        requires=[
            _LANGUAGE_MODEL,
            strictly(
                not_using("lexicon"),
                "{flags} is for words outside a vocabulary, which --lexicon forbids.",
                gives_way=False,
            ),
            not_having("a folder as --lm", lambda search: search.lm and not search.arpa),
        ],
    )
    lexicon: str | None = option(
        None, kinds.INPUT_FILE, "Allow only these words: on each line a word and its output units, or a word alone.",
        requires=_NOT_ALIGNING,
    )  # fmt: skip
    label_lm_weight: float | None = option(
        None, kinds.NOT_NEGATIVE, "The weight of a CTC-CRF model's own n-gram of labels. By default 1, or 0 with --lm.",
        requires=_NOT_ALIGNING,
    )  # fmt: skip
    source_lang: str | None = option(
        None,
        kinds.NAME,
        "For Whisper: the spoken language. By default a manifest's, or it is detected among those it was tuned on.",
    )
    target_lang: str | None = option(
        None, kinds.NAME, "Translate into this language: en for Whisper. A model that was trained to needs no flag.",
        requires=_NOT_ALIGNING,
    )  # fmt: skip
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

"""Settings that shape a prepared speech corpus, and the acoustic conditions to train in."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.command import encoding_option
from sockeye_like.config.options import (
    Change,
    Options,
    Source,
    group,
    having,
    not_having,
    option,
    same_as,
    strictly,
    using,
)
from sockeye_like.tokenizers.options import NEEDS_SUBWORDS, LanguageOptions, SubwordOptions

_UNITS_OR_SUBWORDS = "--units and the subword flags exclude each other."
_NO_SUBWORDS = not_having("subwords", lambda recordings: recordings.subwords.is_raw, "subword", "subword_model")
_NO_UNITS = not_having("--units", lambda recordings: recordings.asks_for_units and recordings.subwords.is_raw, "units")


@dataclass(frozen=True, kw_only=True)
class RecordingOptions(Options):
    """Speech: recordings and features."""

    manifest: tuple[str, ...] | None = option(
        None,
        kinds.several(kinds.FILE_OR_FOLDER),
        "Recordings to train on, with text: TSV, CSV, .xlsx, JSON Lines, lhotse cuts, or a Kaldi or audio folder.",
        change=Change.PER_WORKER,
    )
    source_lang: tuple[str, ...] = same_as(LanguageOptions, "source_lang")
    target_lang: tuple[str, ...] = same_as(LanguageOptions, "target_lang")
    channel: int | None = option(
        None, kinds.integer(0, 63), "Use this audio channel, counted from 0. By default the channels are averaged."
    )
    units: str = option(
        "char", kinds.choice("char", "word"), "The model's output units, unless --subword or --subword-model is given.",
        requires=[strictly(_NO_SUBWORDS, _UNITS_OR_SUBWORDS), _NO_SUBWORDS],
    )  # fmt: skip
    sample_rate: int | None = option(
        None,
        kinds.integer(2000, 192_000),
        "Resample to this. By default the most common rate in the manifest, at most 16000.",
    )
    num_mel_bins: int = option(80, kinds.integer(4, 512), "Channels of the filterbank.")
    max_duration: float = option(
        30.0, kinds.POSITIVE, "Drop recordings of more seconds than this, unless subtitles lie beside them."
    )
    encoding: str = encoding_option()
    subwords: SubwordOptions = group(SubwordOptions)

    requirements = {
        ("subword", "subword_model"): strictly(_NO_UNITS, _UNITS_OR_SUBWORDS),
        "subword_vocab_size": strictly(
            having("--subword", lambda recordings: recordings.subwords.learned, "subword", "subword_model"),
            NEEDS_SUBWORDS,
        ),
    }

    @property
    def asks_for_units(self) -> bool:
        """``--units char`` is the default, but it also counts where it is given after the subword flags."""
        units, *others = map(self.origin, ("units", "subword", "subword_model"))
        is_later = all(units.layer > other.layer for other in others if other.source is not Source.DEFAULT)
        return bool(self.changed("units")) or (units.is_given and is_later)

    def extra_errors(self) -> Iterator[str]:
        if len(set(self.target_lang)) > 1:
            yield "A speech model translates into one --target-lang."


@dataclass(frozen=True, kw_only=True)
class ConditionOptions(Options):
    """Speech: noise, reverberation and gain."""

    gain_perturbation: float = option(
        0.0,
        kinds.real("from 0 to 60", lambda decibels: 0 <= decibels <= 60),
        "Make each recording louder or quieter by up to so many decibels.",
    )
    microphone_perturbation: float = option(
        0.0,
        kinds.real("from 0 to 30", lambda decibels: 0 <= decibels <= 30),
        "Raise or lower broad bands of each recording's spectrum by up to so many decibels, as microphones do.",
    )
    noise_share: float = option(0.0, kinds.SHARE, "The share of the recordings that get background noise.")
    noise_snr: tuple[float, float] = option(
        (5.0, 30.0),
        kinds.pair(kinds.real("from -30 to 100", lambda decibels: -30 <= decibels <= 100)),
        "The lowest and the highest signal-to-noise ratio, in decibels.",
        requires=strictly(using("noise_share")),
    )
    noise_folder: str | None = option(
        None, kinds.INPUT_FOLDER, "Recordings of noise, in place of generated noise.",
        change=Change.PER_WORKER, requires=strictly(using("noise_share")),
    )  # fmt: skip
    reverberation_share: float = option(0.0, kinds.SHARE, "The share that get a room's reverberation.")
    telephone_share: float = option(
        0.0, kinds.SHARE, "The share that get the bandwidth of a telephone or of 8 kHz audio."
    )

    @property
    def flags_in_use(self) -> list[str]:
        shares = "noise_share", "reverberation_share", "telephone_share"
        return self.changed("gain_perturbation", "microphone_perturbation", *shares)

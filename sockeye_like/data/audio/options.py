"""Settings that shape a prepared speech corpus, and the acoustic conditions to train in."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.command import encoding_option
from sockeye_like.config.options import Change, Conflict, Options, group, option
from sockeye_like.tokenizers.options import SubwordOptions

SHARE = kinds.real("from 0 to 1", lambda share: 0 <= share <= 1)


@dataclass(frozen=True, kw_only=True)
class RecordingOptions(Options):
    """Speech: recordings and features."""

    manifest: tuple[str, ...] | None = option(
        None,
        kinds.several(kinds.FILE_OR_FOLDER),
        "Recordings to train on, with text: TSV, CSV, .xlsx, JSON Lines, lhotse cuts, or a Kaldi or audio folder.",
        change=Change.PER_WORKER,
    )
    channel: int | None = option(
        None, kinds.integer(0, 63), "Use this audio channel, counted from 0. By default the channels are averaged."
    )
    units: str = option(
        "char",
        kinds.choice("char", "word"),
        "The model's output units, unless --subword or --subword-model is given.",
    )
    sample_rate: int | None = option(
        None,
        kinds.integer(2000, 192_000),
        "Resample to this. By default the most common rate in the manifest, at most 16000.",
    )
    num_mel_bins: int = option(80, kinds.integer(4, 512), "Channels of the filterbank.")
    max_duration: float = option(30.0, kinds.POSITIVE, "Drop recordings of more seconds than this.")
    encoding: str = encoding_option()
    subwords: SubwordOptions = group(SubwordOptions)

    def own_errors(self) -> Iterator[str]:
        layer = max(self.origin(name).layer for name in ("subword", "subword_model"))
        overrides = self.given("units") and self.origin("units").layer > layer
        if (overrides or self.changed("units")) and (self.subwords.subword or self.subwords.subword_model):
            message = "--units and the subword flags exclude each other."
            yield Conflict(message, ["subword", "subword_model"], ["units"], mutual=True)

    def own_notes(self) -> Iterator[str]:
        if self.subwords.subword or self.subwords.subword_model:
            yield from self.without_effect("beside subwords", "units")


@dataclass(frozen=True, kw_only=True)
class ConditionOptions(Options):
    """Speech: noise, reverberation and gain."""

    gain_perturbation: float = option(
        0.0,
        kinds.real("from 0 to 60", lambda decibels: 0 <= decibels <= 60),
        "Make each recording louder or quieter by up to so many decibels.",
    )
    noise_share: float = option(0.0, SHARE, "The share of the recordings that get background noise.")
    noise_snr: tuple[float, float] = option(
        (5.0, 30.0),
        kinds.pair(kinds.real("from -30 to 100", lambda decibels: -30 <= decibels <= 100)),
        "The lowest and the highest signal-to-noise ratio, in decibels.",
    )
    noise_folder: str | None = option(
        None, kinds.INPUT_FOLDER, "Recordings of noise, in place of generated noise.", change=Change.PER_WORKER
    )
    reverberation_share: float = option(0.0, SHARE, "The share that get a room's reverberation.")
    telephone_share: float = option(0.0, SHARE, "The share that get the bandwidth of a telephone or of 8 kHz audio.")

    @property
    def flags_in_use(self) -> list[str]:
        return self.changed("gain_perturbation", "noise_share", "reverberation_share", "telephone_share")

    def own_errors(self) -> Iterator[str]:
        if not self.noise_share and (flags := self.changed("noise_snr", "noise_folder")):
            message = f"--noise-share is needed for {' and '.join(flags)}."
            yield Conflict(message, ["noise_snr", "noise_folder"], ["noise_share"])

"""Writing a prepared speech corpus. Audio is streamed, so memory grows only with the rows of the manifest."""

import collections
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from sockeye_like.audio.features import FRAMES_A_SECOND, Features, filterbank, hop_of
from sockeye_like.audio.files import open_recording
from sockeye_like.audio.kaldi_matrices import matrix_shape, stored_features
from sockeye_like.audio.recording import Recording, Unreadable
from sockeye_like.audio.sound import resampled
from sockeye_like.config.options import plain_values
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.manifest import Manifest, refuse_unreadable
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import FEATURE_TYPE, ID_TYPE, SAMPLE_TYPE, SAMPLES, SpeechInfo, describe_dropped
from sockeye_like.data.prepared_folder import LENGTH_TYPE, START_TYPE, clear
from sockeye_like.storage.checksums import digest_of, digests_of
from sockeye_like.storage.files import sync, write_file
from sockeye_like.tokenizers.splitters import Subwords
from sockeye_like.tokenizers.units import Labeling, Units

logger = logging.getLogger(__name__)

_HIGHEST_RATE_UNASKED = 16_000
_RECIPE = "max_duration num_mel_bins sample_rate units subword subword_vocab_size subword_model channel".split()

#: A recording's frames, or None if it is too long, and what is wrong with its sound
_Result = tuple[NDArray[Any] | None, list[str]] | Unreadable

#: The numbers of recordings, by reason
_Numbers = collections.defaultdict[str, list[int]]


@dataclass(frozen=True)
class Recipe:
    """How recordings become features and labels."""

    #: What `settings_of` gives, and whether to store samples
    settings: dict[str, Any]
    units: Labeling
    #: None for stored features
    sample_rate: int | None
    bins: int

    @classmethod
    def learn(cls, manifest: Manifest, options: RecordingOptions, units: Labeling | None = None) -> "Recipe":
        _check_has_text(manifest)
        units = units or Units.learn(
            (recording.text for recording in manifest.recordings if recording.text), options.units, options.subwords
        )
        settings = settings_of(options) | {SAMPLES: False}
        if manifest.commonest_rate:
            rate = options.sample_rate or min(manifest.commonest_rate, _HIGHEST_RATE_UNASKED)
            return cls(settings, units, rate, options.num_mel_bins)
        for note in options.without_effect("on stored features", "sample_rate", "num_mel_bins", "channel"):
            logger.info("%s", note)
        return cls(settings, units, None, manifest.stored_bins or 0)

    @classmethod
    def for_samples(cls, manifest: Manifest, options: RecordingOptions, units: Labeling, rate: int) -> "Recipe":
        _check_has_text(manifest)
        if not manifest.commonest_rate:
            raise UserError(f"{manifest.name} lists stored features, but a pretrained model needs the audio.")
        return cls(settings_of(options) | {SAMPLES: True}, units, rate, hop_of(rate))


def settings_of(options: RecordingOptions) -> dict[str, Any]:
    """The settings that shape a prepared corpus. A subword model appears as its digest."""
    values = plain_values(options) | {"subword": options.subwords.learned}
    if options.subwords.subword_model:
        values["subword_model"] = digest_of(Subwords.read(options.subwords.subword_model).model)
    return {name: values[name] for name in _RECIPE}


def prepare_speech(manifest: Manifest, recipe: Recipe, folder: Path, threads: int, show_progress: bool) -> SpeechInfo:
    if bool(manifest.commonest_rate) != bool(recipe.sample_rate):
        trained, listed = ("audio", "stored features") if recipe.sample_rate else ("stored features", "audio")
        raise UserError(f"{manifest.name} lists {listed}, but the training data is {trained}. Give both in one form.")
    bins, most_seconds = recipe.bins, recipe.settings["max_duration"]
    dropped, doubtful, problems = _Numbers(list), _Numbers(list), []
    wanted = {number: recording for number, recording in manifest.numbered.items() if recording.text}
    if len(wanted) < len(manifest.numbered):
        dropped["without text"] = [number for number in manifest.numbered if number not in wanted]
    clear(folder)
    statistics, lines, frame_counts, label_counts = _FeatureStatistics(bins), [], [], []
    with ExitStack() as stack:
        # The first file marks the folder as a prepared corpus, finished or not.
        names = "source.starts source.lengths source.lines source.features target.starts target.lengths target.ids"
        names += " source.groups"
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names.split()}
        results = _in_order(functools.partial(_frames_of, recipe=recipe), wanted.values(), threads)
        bar = stack.enter_context(tqdm(wanted, "Features", unit=" recordings", disable=None if show_progress else True))
        for number, result in zip(bar, results, strict=True):
            if isinstance(result, Unreadable):
                problems.append((wanted[number], result))
                continue
            frames, warnings = result
            if frames is None or not len(frames):
                reason = f"over --max-duration {most_seconds:g}" if frames is None else "shorter than a frame"
                dropped[reason].append(number)
                continue
            for warning in warnings:
                doubtful[warning].append(number)
            labels = recipe.units.encode(wanted[number].text)
            files["source.features"].write(frames.tobytes())
            files["target.ids"].write(np.array(labels, ID_TYPE).tobytes())
            if not recipe.settings[SAMPLES]:
                statistics.add(frames)
            lines.append(number)
            frame_counts.append(len(frames))
            label_counts.append(len(labels))
        refuse_unreadable(manifest.name, problems)
        for warning, numbers in doubtful.items():
            which = manifest.describe(len(numbers), "of its recordings", numbers)
            logger.warning("%s: each of %s %s.", manifest.name, which, warning)
        if not lines:
            raise UserError(f"No recording of {manifest.name} is left: {describe_dropped(dropped, manifest.describe)}.")
        files["source.lines"].write(np.array(lines, LENGTH_TYPE).tobytes())
        files["source.groups"].write(np.array(manifest.groups_of(lines), LENGTH_TYPE).tobytes())
        for side, counts in (("source", frame_counts), ("target", label_counts)):
            files[f"{side}.lengths"].write(np.array(counts, LENGTH_TYPE).tobytes())
            files[f"{side}.starts"].write((np.cumsum(counts) - counts).astype(START_TYPE).tobytes())
        for file in files.values():
            sync(file)
    for name, content in recipe.units.files().items():
        write_file(folder / name, content)
    info = SpeechInfo(
        manifest=manifest.fingerprint,
        recipe=recipe.settings | {"channels": manifest.channels},
        unit_kind=recipe.units.kind,
        unit_files=digests_of(recipe.units.files()),
        sample_rate=recipe.sample_rate,
        bins=bins,
        recordings=len(lines),
        frames=sum(frame_counts),
        labels=sum(label_counts),
        dropped=dict(dropped),
        **statistics.results(),
        groups=list(manifest.groups),
        target_lang=manifest.target_lang,
    )
    info.write(folder)
    return info


def _check_has_text(manifest: Manifest) -> None:
    if not any(recording.text for recording in manifest.recordings):
        raise UserError(f"{manifest.name}: no recording has any text.")


def _frames_of(recording: Recording, recipe: Recipe) -> _Result:
    rate, bins, most_seconds = recipe.sample_rate, recipe.bins, recipe.settings["max_duration"]
    try:
        if rate is None:
            if matrix_shape(recording)[0] / FRAMES_A_SECOND > most_seconds:
                return None, []
            features = stored_features(recording)
            if len(features) and features.shape[1] != bins:
                raise Unreadable(f"a frame has {features.shape[1]} values, but those of the training data have {bins}")
            return features.astype(FEATURE_TYPE), []
        with open_recording(recording) as sound:
            samples = sound.samples(most_seconds)
    except Unreadable as error:
        return error
    if samples is None:
        return None, []
    samples = resampled(samples, sound.rate, rate)
    if not recipe.settings[SAMPLES]:
        return filterbank(samples, rate, bins).astype(FEATURE_TYPE), sound.warnings
    # What overshoots is scaled down, since clipping would distort it.
    scale = 2**15 / max(1, samples.max(initial=0) * 2**15 / (2**15 - 1), -samples.min(initial=0))
    whole = np.pad((samples * scale).round().clip(-(2**15), 2**15 - 1), (0, -len(samples) % bins))
    return whole.astype(SAMPLE_TYPE).reshape(-1, bins), sound.warnings


def _in_order(work: Callable[[Recording], _Result], recordings: Iterable[Recording], threads: int) -> Iterator[_Result]:
    """Maps in a thread pool, with a bounded queue: ``Executor.map`` would run ahead without limit."""
    pending: collections.deque[Future[_Result]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for recording in recordings:
            pending.append(pool.submit(work, recording))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


class _FeatureStatistics:
    def __init__(self, bins: int) -> None:
        self._frames = 0
        self._sums = np.zeros((3, bins))

    def add(self, features: Features) -> None:
        values = features.astype(np.float64)
        self._frames += len(values)
        self._sums += values.sum(0), np.square(values).sum(0), values.var(0) * len(values)

    def results(self) -> dict[str, list[float]]:
        mean, square, within = self._sums / max(1, self._frames)
        deviation = np.sqrt(np.maximum(0, square - mean**2))
        return {"mean": mean.tolist(), "deviation": deviation.tolist(), "deviation_within": np.sqrt(within).tolist()}

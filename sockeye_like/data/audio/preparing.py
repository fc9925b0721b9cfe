"""Writing a prepared speech corpus. Audio is streamed, so memory grows only with the rows of the manifest."""

import collections
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from sockeye_like.config.options import plain_values
from sockeye_like.config.speech import RecordingOptions
from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.filterbank import Features, filterbank
from sockeye_like.data.audio.kaldi_matrices import stored_features
from sockeye_like.data.audio.listing import Listing, refuse_unreadable
from sockeye_like.data.audio.prepared import FEATURE_TYPE, ID_TYPE, Description
from sockeye_like.data.audio.recording import Recording, Unreadable
from sockeye_like.data.audio.sound import open_recording, resampled
from sockeye_like.data.audio.statistics import FeatureStatistics, describe_dropped, report
from sockeye_like.data.audio.units import Units
from sockeye_like.data.prepared_folder import LENGTH_TYPE, START_TYPE, clear, digest_of
from sockeye_like.data.text.splitters import Subwords
from sockeye_like.runtime.files import sync, write_file

logger = logging.getLogger(__name__)

_HIGHEST_RATE_UNASKED = 16_000
_RECIPE = ("max_duration", "num_mel_bins", "sample_rate", "units", "subword", "subword_vocab_size", "subword_model")


@dataclass(frozen=True)
class Recipe:
    """How recordings become features and labels."""

    #: As `settings_of` gives them
    settings: dict[str, Any]
    units: Units
    #: None for stored features
    sample_rate: int | None
    bins: int

    @classmethod
    def learn(cls, listing: Listing, options: RecordingOptions, units: Units | None = None) -> "Recipe":
        if not any(one.text for one in listing.recordings):
            raise UserError(f"{listing.path}: no recording has any text.")
        units = units or Units.learn((one.text for one in listing.recordings if one.text), options)
        if listing.commonest_rate:
            rate = options.sample_rate or min(listing.commonest_rate, _HIGHEST_RATE_UNASKED)
            return cls(settings_of(options), units, rate, options.num_mel_bins)
        for note in options.without_effect("on stored features", "sample_rate", "num_mel_bins"):
            logger.info("%s", note)
        return cls(settings_of(options), units, None, listing.stored_bins or 0)


def settings_of(options: RecordingOptions) -> dict[str, Any]:
    """Those that shape a prepared corpus, with a given file by its content."""
    settings = plain_values(options)
    settings = {name: settings[name] for name in _RECIPE}
    if options.subwords.subword_model:
        settings["subword_model"] = digest_of(Subwords.read(options.subwords.subword_model).model)
    return settings


def prepare_speech(listing: Listing, recipe: Recipe, folder: Path, threads: int, show_progress: bool) -> Description:
    if bool(listing.commonest_rate) != bool(recipe.sample_rate):
        theirs, ours = ("audio", "stored features")[:: 1 if recipe.sample_rate else -1]
        raise UserError(f"{listing.path} lists {ours}, but the training data is {theirs}. Give both in one form.")
    bins, most_seconds = recipe.bins, recipe.settings["max_duration"]
    dropped, wanted, problems = collections.defaultdict[str, list[int]](list), [], []
    for one, seconds in zip(listing.recordings, listing.seconds, strict=True):
        if one.text and seconds <= most_seconds:
            wanted.append(one)
        else:
            dropped[f"over --max-duration {most_seconds:g}" if one.text else "without text"].append(one.line)
    clear(folder)
    statistics, lines, frame_counts, label_counts = FeatureStatistics(bins), [], [], []
    with ExitStack() as stack:
        # The first file marks the folder as a prepared corpus, finished or not.
        names = "source.starts source.lengths source.lines source.features target.starts target.lengths target.ids"
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names.split()}
        results = _in_order(functools.partial(_features_of, rate=recipe.sample_rate, bins=bins), wanted, threads)
        bar = stack.enter_context(tqdm(wanted, "Features", unit=" recordings", disable=None if show_progress else True))
        for one, result in zip(bar, results, strict=True):
            if isinstance(result, Unreadable):
                problems.append((one.line, result))
            elif not len(result):
                dropped["shorter than a frame"].append(one.line)
            else:
                labels = recipe.units.encode(one.text)
                files["source.features"].write(result.astype(FEATURE_TYPE).tobytes())
                files["target.ids"].write(np.array(labels, ID_TYPE).tobytes())
                statistics.add(result)
                lines.append(one.line)
                frame_counts.append(len(result))
                label_counts.append(len(labels))
        refuse_unreadable(listing.path, problems)
        if not lines:
            raise UserError(f"No recording of {listing.path} is left: {describe_dropped(dropped)}.")
        files["source.lines"].write(np.array(lines, LENGTH_TYPE).tobytes())
        for side, counts in (("source", frame_counts), ("target", label_counts)):
            files[f"{side}.lengths"].write(np.array(counts, LENGTH_TYPE).tobytes())
            files[f"{side}.starts"].write((np.cumsum(counts) - counts).astype(START_TYPE).tobytes())
        for file in files.values():
            sync(file)
    for name, content in recipe.units.files().items():
        write_file(folder / name, content)
    description = Description(
        listing=listing.fingerprint,
        recipe=recipe.settings,
        unit_kind=recipe.units.kind,
        unit_files={name: digest_of(content) for name, content in recipe.units.files().items()},
        sample_rate=recipe.sample_rate,
        bins=bins,
        recordings=len(lines),
        frames=sum(frame_counts),
        labels=sum(label_counts),
        dropped=dict(dropped),
        **statistics.results(),
    )
    description.write(folder)
    return description


def prepare_and_report(
    options: RecordingOptions, folder: Path, threads: int, quiet: bool
) -> tuple[list[str], list[str]]:
    """For the prepare_data command. Returns a summary and warnings."""
    logger.info("Reading %s.", options.manifest)
    listing = Listing.read(str(options.manifest), options.encoding)
    return report(
        "Training data", prepare_speech(listing, Recipe.learn(listing, options), folder, threads, not quiet), {}
    )


def _features_of(recording: Recording, rate: int | None, bins: int) -> Features | Unreadable:
    try:
        if rate is None:
            features = stored_features(recording)
            if len(features) and features.shape[1] != bins:
                raise Unreadable(f"a frame has {features.shape[1]} values, but those of the training data have {bins}")
            return features
        with open_recording(recording) as sound:
            samples = np.concatenate([np.zeros(0, np.float32), *sound.blocks])
    except Unreadable as error:
        return error
    return filterbank(resampled(samples, sound.rate, rate), rate, bins)


def _in_order(
    work: Callable[[Recording], Features | Unreadable], recordings: Sequence[Recording], threads: int
) -> Iterator[Features | Unreadable]:
    """Decoding, resampling and NumPy all release the interpreter. Executor.map would run ahead without limit."""
    pending: collections.deque[Future[Features | Unreadable]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for recording in recordings:
            pending.append(pool.submit(work, recording))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

"""From the flags of train and prepare_data to prepared recordings."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sockeye_like.audio.sound import Samples
from sockeye_like.config.reading import input_paths
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Job
from sockeye_like.data.audio.conditions import digest_of_noises, generated_noises, noises_in
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus, SpeechInfo, report
from sockeye_like.data.audio.preparing import Recipe, prepare_speech, settings_of
from sockeye_like.data.prepared_folder import contradictions, refuse_contradictions, unchanging, unless_unusable
from sockeye_like.families.family import LoadOptions, Parent
from sockeye_like.families.speech.family import SpeechBuilder, SpeechFamily
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.table import speech_family
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tasks.options import SpeechPrepareSettings
from sockeye_like.tasks.speech.job import speech_job
from sockeye_like.tokenizers.units import Labeling

logger = logging.getLogger(__name__)


class SpeechDataModule:
    """Both manifests are prepared into the run's scratch folder, unless the training data comes prepared."""

    def __init__(self, settings: SpeechSettings) -> None:
        self._settings = settings

    @property
    def paths(self) -> list[str]:
        settings = self._settings
        listings = [self._validation] if settings.prepared.prepared_data else [self._training, self._validation]
        folders = {os.path.dirname(one.path) for listing in listings for one in listing.recordings}
        named = (
            settings.prepared.prepared_data,
            *(settings.teacher.teacher_model or ()),
            settings.conditions.noise_folder,
        )
        return [*input_paths(settings), *filter(None, [*named, settings.start.finetune]), *folders]

    def identify(self) -> dict[str, str]:
        settings, identity = self._settings, dict(self._builder.identity)
        identity["validation recordings"] = self._validation.fingerprint
        if settings.conditions.noise_folder:
            identity["--noise-folder"] = digest_of_noises(self._noises(16_000))
        if not settings.prepared.prepared_data:
            subwords = settings_of(settings.recordings)["subword_model"]
            given = {"--subword-model": f"digest {subwords}"} if subwords else {}
            return identity | {"training recordings": self._training.fingerprint} | given
        with unchanging(Path(settings.prepared.prepared_data)):
            facts = SpeechInfo.read(Path(settings.prepared.prepared_data))
        stored = {"channel": None} | facts.recipe | {"sample_rate": facts.sample_rate}
        refuse_contradictions(
            settings.prepared.prepared_data, contradictions(stored, settings_of(settings.recordings), settings)
        )
        recipe = f"{facts.recipe} with the units {' '.join(facts.unit_files.values())}"
        return identity | {"training recordings": facts.listing, "prepared as": recipe}

    def prepare(self, scratch: Path) -> None:
        settings, folder = self._settings, self._training_folder(scratch)
        if not settings.prepared.prepared_data:
            wanted = settings_of(settings.recordings, has_samples=bool(self._parent and self._parent.takes_samples))
            if not _holds(folder, self._training, wanted):
                recipe = _recipe(self._training, settings.recordings, self._parent, settings.start.extend_vocab)
                self._prepare(self._training, recipe, folder)
        with unchanging(folder):
            training = SpeechCorpus.open(folder)
            facts, units = training.description, self._units(training)
        # Validation features are only as good as the training data whose units and rate they share.
        shared = facts.recipe | {"units of": facts.listing}
        if not _holds(scratch / "validation", self._validation, shared):
            recipe = Recipe(shared, units, facts.sample_rate, facts.bins)
            self._prepare(self._validation, recipe, scratch / "validation")

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        settings, folders = self._settings, (self._training_folder(scratch), scratch / "validation")
        with unchanging(folders[0]):
            training, validation = (SpeechCorpus.open(one, settings.prepared.corpus_in_memory) for one in folders)
            if settings.dry_run:
                training.check()
            self._units(training)
            listings = None if settings.prepared.prepared_data else self._training, self._validation
            built = self._builder.build(training, validation, self._noises(training.description.sample_rate))
            yield speech_job(settings, built, (training, validation), listings)

    @functools.cached_property
    def _parts(self) -> Sequence[Manifest]:
        """Of --manifest: what is trained on, and then what is held out, if anything."""
        options, size = self._settings.recordings, self._settings.data.validation_size
        listing = _training_listing(options, self._parent)
        return listing.held_apart(size, options.max_duration) if size else [listing]

    @property
    def _training(self) -> Manifest:
        return self._parts[0]

    @functools.cached_property
    def _validation(self) -> Manifest:
        settings, prepared = self._settings, self._settings.prepared.prepared_data
        if settings.data.validation_size:
            return self._parts[1]
        if prepared:
            facts = SpeechInfo.read(Path(prepared))
            rate, channel = facts.sample_rate, facts.recipe.get("channel")
        else:
            rate, channel = self._training.commonest_rate, settings.recordings.channel
        paths = [str(settings.data.validation_manifest)]
        return Manifest.read(paths, settings.recordings.encoding, rate is None, channel)

    @functools.cached_property
    def _builder(self) -> SpeechBuilder:
        parent = Parent.find(self._settings)
        return speech_family(parent.source if parent else None).builder(self._settings, parent)

    @property
    def _parent(self) -> SpeechFamily | None:
        return self._builder.parent

    def _noises(self, rate: int | None) -> list[Samples]:
        options = self._settings.conditions
        if not (rate and options.noise_share):
            return []
        return noises_in(options.noise_folder, rate) if options.noise_folder else generated_noises(rate)

    def _units(self, training: SpeechCorpus) -> Labeling:
        start = self._settings.start
        if self._parent and (units := self._parent.units_of(training, start.extend_vocab)):
            return units
        if self._parent:
            raise UserError(
                f"The training data does not have the units and the kind of features of {start.finetune}. Train on a "
                "manifest, with audio or stored features as that model was, or give prepare_data the same --finetune."
            )
        if training.description.has_samples:
            raise UserError(f"{training.folder} was prepared for a pretrained model. Give the same --finetune here.")
        return training.units

    def _training_folder(self, scratch: Path) -> Path:
        return Path(self._settings.prepared.prepared_data or scratch)

    def _prepare(self, listing: Manifest, recipe: Recipe, folder: Path) -> None:
        threads = self._settings.device.threads or os.cpu_count() or 1
        prepare_speech(listing, recipe, folder, threads, not self._settings.log.quiet)


def prepare_and_report(settings: SpeechPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    """For the prepare_data command. Returns a summary and warnings."""
    source = ModelDir.open_for_training(settings.finetune) if settings.finetune else None
    parent = speech_family(source)(source, LoadOptions()) if source else None
    logger.info("Reading %s.", ", ".join(settings.recordings.manifest or ()))
    listing = _training_listing(settings.recordings, parent)
    recipe = _recipe(listing, settings.recordings, parent, settings.extend_vocab)
    facts = prepare_speech(listing, recipe, folder, settings.max_processes, not settings.log.quiet)
    return report("Training data", facts, {}, listing.describe)


def _training_listing(options: RecordingOptions, parent: SpeechFamily | None) -> Manifest:
    prefers_features = parent is not None and not parent.sample_rate
    return Manifest.read(options.manifest or (), options.encoding, prefers_features, options.channel)


def _recipe(listing: Manifest, options: RecordingOptions, parent: SpeechFamily | None, extend: bool) -> Recipe:
    return parent.recipe(listing, options, extend) if parent else Recipe.learn(listing, options)


def _holds(folder: Path, listing: Manifest, settings: dict[str, object]) -> bool:
    with unless_unusable(folder):
        earlier = SpeechCorpus.open(folder)
        earlier.check()
        facts = earlier.description
        lines = sorted([*earlier.lines.tolist(), *(line for own in facts.dropped.values() for line in own)])
        is_same = facts.listing == listing.fingerprint and facts.recipe == settings | listing.channels
        return is_same and lines == list(listing.numbered)
    return False

"""From the flags of train and prepare_data to prepared recordings."""

import contextlib
import dataclasses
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
from sockeye_like.data.audio.languages import told
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.data.audio.prepared import SpeechCorpus, SpeechInfo, report
from sockeye_like.data.audio.preparing import Recipe, prepare_speech, settings_of
from sockeye_like.data.prepared_folder import contradictions, refuse_contradictions, unchanging, unless_unusable
from sockeye_like.device.devices import usable_cores
from sockeye_like.families.family import LoadOptions, Parent
from sockeye_like.families.speech.family import SpeechBuilder, SpeechData, SpeechFamily
from sockeye_like.families.speech.options import SpeechSettings
from sockeye_like.families.table import speech_family
from sockeye_like.storage.checksums import digests_of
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
        manifests = [self._validation] if settings.prepared.prepared_data else [self._training, self._validation]
        folders = {os.path.dirname(recording.path) for manifest in manifests for recording in manifest.recordings}
        models = *(settings.teacher.teacher_model or ()), settings.start.finetune
        named = settings.prepared.prepared_data, settings.conditions.noise_folder, *models
        return [*input_paths(settings), *filter(None, named), *folders]

    def identify(self) -> dict[str, str]:
        settings, identity = self._settings, dict(self._builder.identity)
        identity["validation recordings"] = self._validation.fingerprint
        if settings.conditions.noise_folder:
            identity["--noise-folder"] = digest_of_noises(self._noises(16_000))
        if not (prepared := settings.prepared.prepared_data):
            subwords = settings_of(settings.recordings)["subword_model"]
            given = {"--subword-model": f"digest {subwords}"} if subwords else {}
            return identity | {"training recordings": self._training.fingerprint} | given
        with unchanging(Path(prepared)):
            info = SpeechInfo.read(Path(prepared))
        stored = info.recipe | {"sample_rate": info.sample_rate, "target_lang": info.target_lang}
        wanted = settings_of(settings.recordings) | {"target_lang": next(iter(settings.recordings.target_lang), None)}
        refuse_contradictions(prepared, contradictions(stored, wanted, settings))
        recipe = f"{info.recipe} with the units {' '.join(info.unit_files.values())}"
        return identity | {"training recordings": info.manifest, "prepared as": recipe}

    def prepare(self, scratch: Path) -> None:
        settings, folder = self._settings, self._training_folder(scratch)
        if not settings.prepared.prepared_data:
            earlier = _earlier_corpus(folder, self._training)
            # A resumed run keeps its units. A launch that left no state may have had another --finetune.
            if not (earlier and settings.start.is_resumed):
                recipe = _recipe(self._training, settings.recordings, self._parent, bool(settings.start.extend_vocab))
                self._prepare(self._training, recipe, folder, earlier)
        with unchanging(folder):
            training = SpeechCorpus.open(folder)
            info, units = training.info, self._units(training)
        # Validation features are only as good as the training data whose units and rate they share.
        recipe = Recipe(info.recipe | {"units of": info.manifest}, units, info.sample_rate, info.bins)
        folder = scratch / "validation"
        self._prepare(self._validation, recipe, folder, _earlier_corpus(folder, self._validation))

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        settings, folders = self._settings, (self._training_folder(scratch), scratch / "validation")
        with unchanging(folders[0]):
            training, validation = (SpeechCorpus.open(folder, settings.prepared.corpus_in_memory) for folder in folders)
            if settings.dry_run:
                training.check()
            self._units(training)
            manifests = None if settings.prepared.prepared_data else self._training, self._validation
            data = SpeechData(training, validation, self._noises(training.info.sample_rate))
            code_of = self._builder.code_of
            codes = [name and code_of(name) for _, name in told(training.groups, settings.recordings.source_lang)]
            yield speech_job(settings, self._builder.build(data.speaking(codes, code_of)), manifests)

    @functools.cached_property
    def _parts(self) -> Sequence[Manifest]:
        """The part of --manifest that is trained on, and then the part that is held out, if any."""
        options, size = self._settings.recordings, self._settings.data.validation_size
        manifest = _training_manifest(options, self._parent)
        return manifest.held_apart(size, options.max_duration) if size else [manifest]

    @property
    def _training(self) -> Manifest:
        return self._parts[0]

    @functools.cached_property
    def _validation(self) -> Manifest:
        settings, prepared = self._settings, self._settings.prepared.prepared_data
        if settings.data.validation_size:
            return self._parts[1]
        if prepared:
            info = SpeechInfo.read(Path(prepared))
            rate, channel, target = info.sample_rate, info.recipe["channel"], info.target_lang
        else:
            training = self._training
            rate, channel, target = training.commonest_rate, settings.recordings.channel, training.target_lang
        paths, spoken = settings.data.validation_manifest or (), settings.recordings.source_lang
        options = dataclasses.replace(
            settings.recordings,
            channel=channel,
            source_lang=spoken if len(spoken) in (1, len(paths)) else (),
            target_lang=(target,) if target else (),
        )
        return Manifest.read(paths, options, rate is None)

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
        if self._parent and (units := self._parent.units_of(training, bool(start.extend_vocab))):
            return units
        if self._parent:
            raise UserError(
                f"The training data does not have the units and the kind of features of {start.finetune}. Train on a "
                "manifest, with audio or stored features as that model was, or give prepare_data the same --finetune."
            )
        if training.info.has_samples:
            raise UserError(f"{training.folder} was prepared for a pretrained model. Give the same --finetune here.")
        return training.units

    def _training_folder(self, scratch: Path) -> Path:
        return Path(self._settings.prepared.prepared_data or scratch)

    def _prepare(self, manifest: Manifest, recipe: Recipe, folder: Path, earlier: SpeechInfo | None) -> None:
        if not (earlier and _was_made_by(earlier, recipe)):
            threads = self._settings.device.threads or usable_cores()
            prepare_speech(manifest, recipe, folder, threads, not self._settings.log.quiet)


def prepare_and_report(settings: SpeechPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    """Does the work of the prepare_data command. Returns a summary and warnings."""
    source = ModelDir.open_for_training(settings.finetune) if settings.finetune else None
    parent = speech_family(source)(source, LoadOptions()) if source else None
    logger.info("Reading %s.", ", ".join(settings.recordings.manifest or ()))
    manifest = _training_manifest(settings.recordings, parent)
    recipe = _recipe(manifest, settings.recordings, parent, bool(settings.extend_vocab))
    info = prepare_speech(manifest, recipe, folder, settings.max_processes, not settings.log.quiet)
    return report("Training data", info, {}, manifest.describe)


def _training_manifest(options: RecordingOptions, parent: SpeechFamily | None) -> Manifest:
    prefers_features = parent is not None and not parent.sample_rate
    if parent and parent.target_lang and not options.target_lang:
        options = dataclasses.replace(options, target_lang=(parent.target_lang,))
    return Manifest.read(options.manifest or (), options, prefers_features)


def _recipe(manifest: Manifest, options: RecordingOptions, parent: SpeechFamily | None, extend: bool) -> Recipe:
    return parent.recipe(manifest, options, extend) if parent else Recipe.learn(manifest, options)


def _earlier_corpus(folder: Path, manifest: Manifest) -> SpeechInfo | None:
    """The corpus in `folder`, if it is intact and was prepared from this manifest."""
    with unless_unusable(folder):
        earlier = SpeechCorpus.open(folder)
        earlier.check()
        info = earlier.info
        lines = sorted([*earlier.lines.tolist(), *(line for numbers in info.dropped.values() for line in numbers)])
        is_same = info.manifest == manifest.fingerprint and info.recipe["channels"] == manifest.channels
        if is_same and lines == list(manifest.numbered):
            languages = info.groups, earlier.group_numbers.tolist(), info.target_lang
            if languages == (manifest.groups, manifest.groups_of(earlier.lines.tolist()), manifest.target_lang):
                return info
    return None


def _was_made_by(info: SpeechInfo, recipe: Recipe) -> bool:
    units = digests_of(recipe.units.files())
    wanted = recipe.settings | {"channels": info.recipe["channels"]}, units, recipe.sample_rate, recipe.bins
    return (info.recipe, info.unit_files, info.sample_rate, info.bins) == wanted

"""From the flags of train to prepared recordings."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.config.reading import input_paths
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Job
from sockeye_like.data.audio.listing import Listing
from sockeye_like.data.audio.prepared import Description, SpeechCorpus
from sockeye_like.data.audio.preparing import Recipe, prepare_speech, settings_of
from sockeye_like.data.audio.units import Units
from sockeye_like.data.prepared_folder import contradictions, refuse_contradictions, unchanging, unless_unusable
from sockeye_like.tasks.speech.job import speech_job
from sockeye_like.tasks.speech.model_folder import SpeechConfig
from sockeye_like.tasks.speech.options import SpeechSettings
from sockeye_like.tasks.speech.teacher import Teacher


class SpeechJobSource:
    """Both manifests are prepared into the run's scratch folder, unless the training data comes prepared."""

    def __init__(self, settings: SpeechSettings) -> None:
        self._settings = settings

    @property
    def paths(self) -> list[str]:
        listings = [self._validation] if self._settings.prepared.prepared_data else [self._training, self._validation]
        folders = {os.path.dirname(one.path) for listing in listings for one in listing.recordings}
        return [
            *input_paths(self._settings),
            *filter(
                None,
                [
                    self._settings.prepared.prepared_data,
                    self._settings.teacher.teacher_model,
                    self._settings.start.finetune,
                ],
            ),
            *folders,
        ]

    def identify(self) -> dict[str, str]:
        identity, settings = {"validation recordings": self._validation.fingerprint}, self._settings
        if self._teacher:
            identity["--teacher-model"] = f"weights with digest {self._teacher.digest}"
        if not settings.prepared.prepared_data:
            subwords = settings_of(settings.recordings)["subword_model"]
            given = {"--subword-model": f"digest {subwords}"} if subwords else {}
            return identity | {"training recordings": self._training.fingerprint} | given
        with unchanging(Path(settings.prepared.prepared_data)):
            facts = Description.read(Path(settings.prepared.prepared_data))
        stored = facts.recipe | {"sample_rate": facts.sample_rate}
        refuse_contradictions(
            settings.prepared.prepared_data, contradictions(stored, settings_of(settings.recordings), settings)
        )
        recipe = f"{facts.recipe} with the units {' '.join(facts.unit_files.values())}"
        return identity | {"training recordings": facts.listing, "prepared as": recipe}

    def prepare(self, scratch: Path) -> None:
        settings, folder = self._settings, self._training_folder(scratch)
        if not settings.prepared.prepared_data and not _holds(folder, self._training, settings_of(settings.recordings)):
            units = self._inherited
            if units and settings.start.extend_vocab:
                units = units.extended(one.text for one in self._training.recordings)
            self._prepare(self._training, Recipe.learn(self._training, settings.recordings, units), folder)
        with unchanging(folder):
            training = SpeechCorpus.open(folder)
        facts = training.description
        # Validation features are only as good as the training data whose units and rate they share.
        shared = facts.recipe | {"units of": facts.listing}
        if not _holds(scratch / "validation", self._validation, shared):
            recipe = Recipe(shared, training.units, facts.sample_rate, facts.bins)
            self._prepare(self._validation, recipe, scratch / "validation")

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        with unchanging(self._training_folder(scratch)):
            folders = self._training_folder(scratch), scratch / "validation"
            training, validation = (
                SpeechCorpus.open(folder, self._settings.prepared.corpus_in_memory) for folder in folders
            )
            if self._settings.dry_run:
                training.check()
            self._check_inheritance(training)
            listings = None if self._settings.prepared.prepared_data else self._training, self._validation
            yield speech_job(self._settings, training, validation, listings, self._teacher)

    @functools.cached_property
    def _training(self) -> Listing:
        return Listing.read(
            str(self._settings.recordings.manifest),
            self._settings.recordings.encoding,
            bool(self._start and not self._start.sample_rate),
        )

    @functools.cached_property
    def _validation(self) -> Listing:
        settings = self._settings
        rate = (
            Description.read(Path(settings.prepared.prepared_data)).sample_rate
            if settings.prepared.prepared_data
            else self._training.commonest_rate
        )
        return Listing.read(
            str(settings.data.validation_manifest), settings.recordings.encoding, prefers_features=rate is None
        )

    @functools.cached_property
    def _teacher(self) -> Teacher | None:
        return Teacher(self._settings.teacher.teacher_model) if self._settings.teacher.teacher_model else None

    @functools.cached_property
    def _start(self) -> SpeechConfig | None:
        return SpeechConfig.read(Path(self._settings.start.finetune)) if self._settings.start.finetune else None

    @functools.cached_property
    def _inherited(self) -> Units | None:
        return Units.read(Path(str(self._settings.start.finetune)), self._start.unit_kind) if self._start else None

    def _check_inheritance(self, training: SpeechCorpus) -> None:
        if not (self._start and self._inherited):
            return
        old, own = self._inherited.vocabulary.tokens, training.units.vocabulary.tokens
        is_same = (own[: len(old)] if self._settings.start.extend_vocab else own) == old
        if not is_same or training.description.sample_rate != self._start.sample_rate:
            raise UserError(
                f"The training data does not have the units and the kind of features of "
                f"{self._settings.start.finetune}. Train on a manifest, "
                "with audio or stored features as that model was."
            )

    def _training_folder(self, scratch: Path) -> Path:
        return Path(self._settings.prepared.prepared_data or scratch)

    def _prepare(self, listing: Listing, recipe: Recipe, folder: Path) -> None:
        prepare_speech(
            listing, recipe, folder, self._settings.device.threads or os.cpu_count() or 1, not self._settings.log.quiet
        )


def _holds(folder: Path, listing: Listing, settings: dict[str, object]) -> bool:
    with unless_unusable(folder):
        earlier = SpeechCorpus.open(folder)
        earlier.check()
        facts = earlier.description
        lines = sorted([*earlier.lines.tolist(), *(line for own in facts.dropped.values() for line in own)])
        is_same = facts.listing == listing.fingerprint and facts.recipe == settings
        return is_same and lines == [one.line for one in listing.recordings]
    return False

"""From the flags of train to prepared recordings."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.config.reading import input_paths
from sockeye_like.config.train import TrainConfig
from sockeye_like.data.prepared_folder import contradictions, refuse_contradictions, unchanging
from sockeye_like.data.speech.listing import Listing
from sockeye_like.data.speech.prepared import Description, SpeechCorpus
from sockeye_like.data.speech.preparing import Recipe, prepare_speech, settings_of
from sockeye_like.data.speech.units import Units
from sockeye_like.errors import UserError
from sockeye_like.protocols import Job
from sockeye_like.tasks.speech.job import speech_job
from sockeye_like.tasks.speech.model_config import SpeechConfig
from sockeye_like.tasks.speech.twin import Twin


class SpeechSource:
    """Both manifests are prepared into the run's scratch folder, unless the training data comes prepared."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config

    @property
    def paths(self) -> list[str]:
        listings = [self._validation] if self._config.prepared_data else [self._training, self._validation]
        folders = {os.path.dirname(one.path) for listing in listings for one in listing.recordings}
        return [
            *input_paths(self._config),
            *filter(None, [self._config.prepared_data, self._config.twin_model, self._config.finetune]),
            *folders,
        ]

    def identify(self) -> dict[str, str]:
        identity, config = {"validation recordings": self._validation.fingerprint}, self._config
        if self._twin:
            identity["--twin-model"] = f"weights with digest {self._twin.digest}"
        if not config.prepared_data:
            subwords = settings_of(config)["subword_model"]
            given = {"--subword-model": f"digest {subwords}"} if subwords else {}
            return identity | {"training recordings": self._training.fingerprint} | given
        with unchanging(Path(config.prepared_data)):
            facts = Description.read(Path(config.prepared_data))
        stored = facts.recipe | {"sample_rate": facts.sample_rate}
        refuse_contradictions(config.prepared_data, contradictions(stored, settings_of(config), config))
        recipe = f"{facts.recipe} with the units {' '.join(facts.unit_files.values())}"
        return identity | {"training recordings": facts.listing, "prepared as": recipe}

    def prepare(self, scratch: Path) -> None:
        config, folder = self._config, self._training_folder(scratch)
        if not config.prepared_data and not _holds(folder, self._training, settings_of(config)):
            units = self._inherited
            if units and config.extend_vocab:
                units = units.extended(one.text for one in self._training.recordings)
            self._prepare(self._training, Recipe.learn(self._training, config, units), folder)
        with unchanging(folder):
            training = SpeechCorpus.open(folder)
        facts = training.description
        # Validation features are only as good as the training data whose units and rate they share.
        settings = facts.recipe | {"units of": facts.listing}
        if not _holds(scratch / "validation", self._validation, settings):
            recipe = Recipe(settings, training.units, facts.sample_rate, facts.bins)
            self._prepare(self._validation, recipe, scratch / "validation")

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        with unchanging(self._training_folder(scratch)):
            folders = self._training_folder(scratch), scratch / "validation"
            training, validation = (SpeechCorpus.open(folder, self._config.corpus_in_memory) for folder in folders)
            self._check_inheritance(training)
            yield speech_job(self._config, training, validation, self._validation, self._twin)

    @functools.cached_property
    def _training(self) -> Listing:
        return Listing.read(
            str(self._config.manifest), self._config.encoding, bool(self._start and not self._start.sample_rate)
        )

    @functools.cached_property
    def _validation(self) -> Listing:
        config = self._config
        rate = (
            Description.read(Path(config.prepared_data)).sample_rate
            if config.prepared_data
            else self._training.commonest_rate
        )
        return Listing.read(str(config.validation_manifest), config.encoding, prefers_features=rate is None)

    @functools.cached_property
    def _twin(self) -> Twin | None:
        return Twin(self._config.twin_model) if self._config.twin_model else None

    @functools.cached_property
    def _start(self) -> SpeechConfig | None:
        return SpeechConfig.read(Path(self._config.finetune)) if self._config.finetune else None

    @functools.cached_property
    def _inherited(self) -> Units | None:
        return Units.read(Path(str(self._config.finetune)), self._start.unit_kind) if self._start else None

    def _check_inheritance(self, training: SpeechCorpus) -> None:
        if not (self._start and self._inherited):
            return
        old, own = self._inherited.vocabulary.tokens, training.units.vocabulary.tokens
        is_same = (own[: len(old)] if self._config.extend_vocab else own) == old
        if not is_same or training.description.sample_rate != self._start.sample_rate:
            raise UserError(
                f"The training data does not have the units and the kind of features of {self._config.finetune}. "
                "Train on a manifest, with audio or stored features as that model was."
            )

    def _training_folder(self, scratch: Path) -> Path:
        return Path(self._config.prepared_data or scratch)

    def _prepare(self, listing: Listing, recipe: Recipe, folder: Path) -> None:
        prepare_speech(listing, recipe, folder, self._config.threads or os.cpu_count() or 1, not self._config.quiet)


def _holds(folder: Path, listing: Listing, settings: dict[str, object]) -> bool:
    try:
        earlier = SpeechCorpus.open(folder)
    except UserError:
        return False
    lines = sorted([*earlier.lines.tolist(), *(line for own in earlier.description.dropped.values() for line in own)])
    is_same = earlier.description.listing == listing.fingerprint and earlier.description.recipe == settings
    return is_same and lines == [one.line for one in listing.recordings]

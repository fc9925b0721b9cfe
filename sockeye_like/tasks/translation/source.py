"""From the flags of train to prepared text, for a translation or a language model."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from sockeye_like.config.factors import SIDES
from sockeye_like.config.options import as_typed, flag
from sockeye_like.config.reading import input_paths
from sockeye_like.config.train import TrainConfig
from sockeye_like.data.codec import Codec
from sockeye_like.data.parallel_text import ParallelText, fingerprint_of, training_texts
from sockeye_like.data.prepared import Manifest, PreparedCorpus
from sockeye_like.data.prepared_folder import contradictions, refuse_contradictions, unchanging
from sockeye_like.data.preparing import prepare_corpus, recipe_of
from sockeye_like.data.vocabulary import vocabulary_name
from sockeye_like.errors import UserError
from sockeye_like.protocols import Job
from sockeye_like.tasks.translation.job import translation_job
from sockeye_like.tasks.translation.model_config import ModelConfig

_GIVEN_FILES = ("source_vocab", "target_vocab", "subword_model", "source_factor_vocabs", "target_factor_vocabs")


class TranslationSource:
    """Plain text is prepared into the run's scratch folder, and from there on is prepared data like any other."""

    def __init__(self, config: TrainConfig) -> None:
        self._config, self._texts = config, training_texts(config)
        self._start = ModelConfig.read(Path(config.finetune)) if config.finetune else None

    @property
    def paths(self) -> list[str]:
        return [*input_paths(self._config), *filter(None, [self._config.prepared_data, self._config.finetune])]

    def identify(self) -> dict[str, str]:
        config, identity = self._config, {"validation text": str(self._validation.fingerprint)}
        recipe = self._manifest.recipe if self._manifest else recipe_of(config, self._inherited)
        if manifest := self._manifest:
            _check_against_flags(manifest, config)
            identity["prepared vocabularies"] = " ".join(manifest.codec_files.values())
            identity["prepared length limit"] = as_typed(recipe["max_seq_len"])
        self._check_counts(
            manifest.factor_counts if manifest else [len(config.source_factors), len(config.target_factors)]
        )
        identity["training text"] = manifest.text if manifest else fingerprint_of(self._texts)
        if "inherited" in recipe:
            identity["the vocabularies of --finetune"] = f"digest {recipe['inherited']}"
        return identity | {flag(name): f"digest {as_typed(recipe[name])}" for name in _GIVEN_FILES if recipe[name]}

    def prepare(self, scratch: Path) -> None:
        config = self._config
        if config.prepared_data:
            return
        with contextlib.suppress(UserError):
            earlier = PreparedCorpus.open(scratch, config.task).manifest
            if earlier.text == fingerprint_of(self._texts) and earlier.recipe == recipe_of(
                config, self._inherited, config.extend_vocab
            ):
                return
        prepare_corpus(
            self._texts,
            config,
            scratch,
            inherited=self._inherited,
            extend=config.extend_vocab,
            show_progress=not config.quiet,
        )

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        config = self._config
        folder = Path(config.prepared_data or scratch)
        with unchanging(folder):
            prepared = PreparedCorpus.open(folder, config.task, config.corpus_in_memory)
            if (old := self._inherited) and not (
                prepared.codec.is_extension_of(old) and (config.extend_vocab or old.is_extension_of(prepared.codec))
            ):
                raise UserError(
                    f"{folder} does not have the vocabularies and subwords of {config.finetune}. Give those files to "
                    "prepare_data as --source-vocab, --target-vocab and --subword-model, or train on the text."
                )
            yield translation_job(config, prepared, self._validation, self._start.shape if self._start else None)

    @functools.cached_property
    def _manifest(self) -> Manifest | None:
        if not self._config.prepared_data:
            return None
        with unchanging(Path(self._config.prepared_data)):
            return Manifest.read(Path(self._config.prepared_data), self._config.task)

    @functools.cached_property
    def _validation(self) -> ParallelText:
        config, factors = self._config, (self._config.validation_source_factors, self._config.validation_target_factors)
        tag_side = self._manifest.recipe["language_tag"] if self._manifest else config.language_tag
        return ParallelText(
            config.validation_source or "", config.validation_target or "", config.encoding, *factors, tag_side
        )

    @functools.cached_property
    def _inherited(self) -> Codec | None:
        return self._start.read_codec(Path(str(self._config.finetune))) if self._start else None

    def _check_counts(self, factor_counts: Sequence[int]) -> None:
        config, corpora = self._config, len(self._manifest.corpora if self._manifest else self._texts)
        if len(config.corpus_weights) not in (0, corpora):
            raise UserError(f"--corpus-weights needs one weight for each of the {corpora} corpora.")
        for number, (side, count) in enumerate(zip(SIDES, factor_counts, strict=True)):
            if (given := len(getattr(config, f"validation_{side}_factors"))) != count:
                raise UserError(
                    f"The training data has {count} {side} factors, but --validation-{side}-factors gives {given}."
                )
            if self._start and (wanted := len(self._start.shape.factors[number])) != count:
                raise UserError(f"The training data has {count} {side} factors, but {config.finetune} has {wanted}.")


def _check_against_flags(manifest: Manifest, config: TrainConfig) -> None:
    wanted = {name: value for name, value in recipe_of(config).items() if not _is_own_file(name, value, manifest)}
    if config.finetune:
        del wanted["max_seq_len"]
    faults = contradictions(manifest.recipe, wanted, config)
    if config.ties_embeddings and len({manifest.codec_files[vocabulary_name(side)] for side in ("src", "trg")}) > 1:
        faults.append(
            f"--weight-tying-type {config.weight_tying_type} needs data prepared with --shared-vocab "
            "(trg_softmax does not)"
        )
    refuse_contradictions(str(config.prepared_data), faults)


def _is_own_file(name: str, digests: str | list[str], manifest: Manifest) -> bool:
    own = set(manifest.codec_files.values())
    return name in _GIVEN_FILES and own >= set(digests if isinstance(digests, list) else [digests])

"""From the flags of train to a translation job."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.config.options import as_typed, flag
from sockeye_like.config.reading import input_paths
from sockeye_like.config.train import TrainConfig
from sockeye_like.data.encoding import encode_pairs
from sockeye_like.data.feed import ShuffledFeed, sorted_batches
from sockeye_like.data.prepared import Manifest, PreparedCorpus
from sockeye_like.data.prepared_folder import contradictions, refuse_contradictions, unchanging
from sockeye_like.data.preparing import prepare_corpus, recipe_of
from sockeye_like.data.text import ParallelText
from sockeye_like.errors import UserError
from sockeye_like.models.encoder_decoder import EncoderDecoder, ModelShape
from sockeye_like.protocols import Job
from sockeye_like.tasks.config_file import CONFIG_NAME
from sockeye_like.tasks.parameter_counts import parameter_counts
from sockeye_like.tasks.translation.checkpoint_decoder import SampleTranslator
from sockeye_like.tasks.translation.model_config import ModelConfig
from sockeye_like.tasks.translation.task import TranslationTask, lengths_of, load_batch

_GIVEN_FILES = ("source_vocab", "target_vocab", "subword_model")
_UNITS = {"word": "target tokens", "max-word": "padded positions at most", "sentence": "sentences"}


class TranslationSource:
    """Plain text is prepared into the run's scratch folder, and from there on is prepared data like any other."""

    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._text = ParallelText(config.source or "", config.target or "", config.encoding)
        self._validation = ParallelText(config.validation_source or "", config.validation_target or "", config.encoding)

    @property
    def paths(self) -> list[str]:
        return [*input_paths(self._config), *filter(None, [self._config.prepared_data])]

    def identify(self) -> dict[str, str]:
        identity = {"validation text": str(self._validation.fingerprint)}
        if self._config.prepared_data:
            folder = Path(self._config.prepared_data)
            with unchanging(folder):
                manifest = Manifest.read(folder)
            _check_against_flags(manifest, self._config)
            recipe, identity["training text"] = manifest.recipe, manifest.text
            identity["prepared vocabularies"] = " ".join(manifest.codec_files.values())
            identity["prepared length limit"] = as_typed(recipe["max_seq_len"])
        else:
            recipe, identity["training text"] = recipe_of(self._config), str(self._text.fingerprint)
        return identity | {flag(name): f"digest {recipe[name]}" for name in _GIVEN_FILES if recipe[name]}

    def prepare(self, scratch: Path) -> None:
        if self._config.prepared_data:
            return
        with contextlib.suppress(UserError):
            earlier = PreparedCorpus.open(scratch).manifest
            if earlier.text == str(self._text.fingerprint) and earlier.recipe == recipe_of(self._config):
                return
        prepare_corpus(self._text, self._config, scratch, show_progress=not self._config.quiet)

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        folder = Path(self._config.prepared_data or scratch)
        with unchanging(folder):
            yield self._job(PreparedCorpus.open(folder))

    def _job(self, prepared: PreparedCorpus) -> Job:
        config, codec, statistics = self._config, prepared.codec, prepared.manifest.statistics
        if config.batch_type == "max-word" and config.batch_size <= max(statistics.longest):
            raise UserError(
                f"--batch-size {config.batch_size} cannot hold the longest sentence, of {max(statistics.longest)} "
                "tokens and its end symbol. Raise it, or lower --max-seq-len."
            )
        pairs = list(self._validation.pairs())
        validation, validation_statistics = encode_pairs(pairs, codec, statistics.max_lengths)
        validation_statistics.require_pairs(f"{self._validation.source} and {self._validation.target}")
        source_length, target_length = statistics.max_lengths
        shape = ModelShape(config, (len(codec.source), len(codec.target)), (source_length, target_length))
        model_config = ModelConfig(shape, codec.takes_raw_text, statistics.length_ratio)
        model = EncoderDecoder(shape)
        summary = [
            *statistics.summary("Training data"),
            *validation_statistics.summary("Validation data"),
            f"Vocabulary: {len(codec.source):,} source and {len(codec.target):,} target tokens"
            + (", shared" if codec.source.tokens == codec.target.tokens else ""),
            parameter_counts(model),
            f"Batch: {config.batch_size:,} {_UNITS[config.batch_type]}",
        ]
        decoder = None
        if config.decode_and_evaluate:
            decoder = SampleTranslator(model, model_config, codec, pairs, config.decode_and_evaluate)
            summary.append(decoder.describe())
        corpus = prepared.corpus
        return Job(
            task=TranslationTask(model, config),
            feed=ShuffledFeed(lengths_of(corpus), functools.partial(load_batch, corpus), config, config.seed),
            validation=sorted_batches(lengths_of(validation), functools.partial(load_batch, validation), config),
            decoder=decoder,
            chance_perplexity=len(codec.target),
            files={CONFIG_NAME: model_config.to_yaml(), **codec.files()},
            summary=summary,
            batch_size=config.batch_size,
            warnings=statistics.warnings("Training data") + validation_statistics.warnings("Validation data"),
        )


def _check_against_flags(manifest: Manifest, config: TrainConfig) -> None:
    wanted = {name: value for name, value in recipe_of(config).items() if not _is_own_file(name, value, manifest)}
    faults = contradictions(manifest.recipe, wanted, config)
    source_vocabulary, target_vocabulary, *_ = manifest.codec_files.values()
    if config.ties_embeddings and source_vocabulary != target_vocabulary:
        faults.append(
            f"--weight-tying-type {config.weight_tying_type} needs data prepared with --shared-vocab "
            "(trg_softmax does not)"
        )
    refuse_contradictions(str(config.prepared_data), faults)


def _is_own_file(name: str, digest: object, manifest: Manifest) -> bool:
    return name in _GIVEN_FILES and digest in manifest.codec_files.values()

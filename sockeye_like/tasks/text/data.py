"""From the flags of train to prepared text, for a translation or a language model."""

import contextlib
import dataclasses
import functools
import logging
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sockeye_like.config.options import as_typed, flag
from sockeye_like.config.reading import input_paths
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import AS_RECORDED, Job
from sockeye_like.data.prepared_folder import contradictions, refuse_contradictions, unchanging, unless_unusable
from sockeye_like.data.text.inspection import CLEANING_RULES
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.data.text.parallel_text import ParallelText, TextFiles, fingerprint_of
from sockeye_like.data.text.prepared import PreparedCorpus, TextInfo
from sockeye_like.data.text.preparing import prepare_corpus, recipe_of, settings_of
from sockeye_like.data.text.selection import held_out_text
from sockeye_like.data.text.tokenization import with_subwords_decided
from sockeye_like.families.family import Parent
from sockeye_like.families.table import text_family
from sockeye_like.families.text.family import TextBuilder
from sockeye_like.families.text.options import TextSettings
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tasks.text.job import translation_job
from sockeye_like.tasks.text.preparation import languages_for, text_files, with_fields
from sockeye_like.tasks.text.task import Teachers
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.prompts import MESSAGES
from sockeye_like.tokenizers.splitters import SUBWORD_MODEL_NAME, Subwords
from sockeye_like.tokenizers.tokenizer import Tokenizers
from sockeye_like.tokenizers.vocabulary import read_tokens, vocabulary_name

logger = logging.getLogger(__name__)

_SELECTING = (
    "clean",
    "validation_size",
    "byte_fallback",
    "text_augmentation",
    "end_of_prepending_tag",
    "cleaning",
    "term_augmentation",
    "preference_loss",
)
_GIVEN_FILES = ("source_vocab", "target_vocab", "subword_model", "source_factor_vocabs", "target_factor_vocabs")


class TextDataModule:
    """Plain text is prepared into the run's scratch folder, and from there on is prepared data like any other."""

    def __init__(self, settings: TextSettings) -> None:
        self._settings = settings
        self._parent = Parent.find(settings)

    @property
    def paths(self) -> list[str]:
        return [
            *input_paths(self._settings),
            *filter(None, [self._settings.prepared.prepared_data, self._settings.start.finetune]),
            *(self._settings.teacher.teacher_model or ()),
        ]

    def identify(self) -> dict[str, str]:
        """A resume compares these with those in its state, so their wording must stay."""
        settings, info = self._settings, self._info
        identity = {"pretrained model": self._builder.identity} if self._builder.identity else {}
        identity["validation text"] = str(self._validation.fingerprint) if self._validation else "held out"
        recipe = info.recipe if info else self._recipe()
        if info:
            self._check_prepared(info)
            identity["prepared vocabularies"] = " ".join(info.codec_files.values())
            identity["prepared length limit"] = as_typed(recipe["max_seq_len"])
            if chosen := [f"{name} {recipe[name]}" for name in _SELECTING if recipe[name]]:
                identity["prepared selection"] = f"{info.statistics.kept} pairs by {', '.join(chosen)}"
        else:
            self._check_counts(len(self._texts), list(map(len, settings.corpus.factors.files)))
            if recipe["cleaning"]:
                identity["what --clean goes by"] = recipe["cleaning"]
        identity["training text"] = info.text if info else fingerprint_of(self._texts)
        if self._teachers:
            identity["--teacher-model"] = f"weights with digest {self._teachers.digest}"
        if recipe["inherited"] and not settings.takes_vocabulary_of_teacher:
            digest = f"digest {recipe['inherited']}"
            identity["the vocabularies of --finetune"] = AS_RECORDED if settings.start.substitute else digest
        return identity | {flag(name): f"digest {as_typed(recipe[name])}" for name in _GIVEN_FILES if recipe[name]}

    def prepare(self, scratch: Path) -> None:
        settings = self._settings
        if settings.prepared.prepared_data:
            return
        with unless_unusable(scratch):
            earlier, recipe = TextInfo.read(scratch, settings.task), self._recipe()
            if settings.start.substitute:
                # The run's vocabularies may have grown past the parent's. The resume checks that these are the run's.
                recipe["inherited"] = earlier.recipe["inherited"]
            # A recipe does not tell what sampling and shared embeddings have done to the vocabularies. A resume has
            # the same settings, but a launch that left no state may have had others.
            is_in_doubt = settings.sampling.subword_sampling or any(settings.corpus.factors.files)
            may_reuse = settings.start.is_resumed or not is_in_doubt
            if may_reuse and earlier.text == fingerprint_of(self._texts) and earlier.recipe == recipe:
                PreparedCorpus.open(scratch, settings.task, inherited=self._inherited).check()
                return
        prepare_corpus(
            self._texts,
            self._corpus_options,
            scratch,
            validation=self._validation,
            inherited=self._inherited,
            extend=self._extend,
            kept_characters=self._tokens_of_the_run(),
            subwords=self._subwords_of_the_run(),
            cleaning_rules=self._cleaning_rules,
            every_piece=bool(settings.sampling.subword_sampling),
            factors_share_embedding=[
                settings.factors.each(side, "share_embedding", len(files), False)
                for side, files in enumerate(settings.corpus.factors.files)
            ],
            show_progress=not settings.log.quiet,
        )

    @contextlib.contextmanager
    def open(self, scratch: Path) -> Iterator[Job]:
        settings = self._settings
        folder = Path(settings.prepared.prepared_data or scratch)
        with unchanging(folder):
            prepared = PreparedCorpus.open(folder, settings.task, settings.prepared.corpus_in_memory, self._inherited)
            if settings.dry_run:
                prepared.check()
            if (old := self._inherited) and not (
                prepared.tokenizers.is_extension_of(old)
                and (self._extend is not False or old.is_extension_of(prepared.tokenizers))
            ):
                raise UserError(
                    f"{folder} does not have the vocabularies and subwords of {settings.start.finetune}. Give "
                    "prepare_data the same --finetune and --extend-vocab, or train on the text."
                )
            built = self._builder.build(prepared)
            info, is_temporary = prepared.info, settings.dry_run and not settings.prepared.prepared_data
            validation = self._validation or held_out_text(
                folder,
                self._files.has_source,
                info.factor_counts,
                bool(info.recipe["language_tag"]),
                info.recipe["fields"],
            )
            summary = info.summary(None if is_temporary else folder)
            yield translation_job(settings, prepared, self._texts, validation, built, summary, self._teachers)

    def _recipe(self) -> dict[str, Any]:
        return recipe_of(
            self._texts, self._corpus_options, self._validation, self._inherited, self._extend, self._cleaning_rules
        )

    @functools.cached_property
    def _cleaning_rules(self) -> int:
        # A resume writes a damaged config again.
        with contextlib.suppress(UserError, KeyError):
            if self._settings.start.is_resumed:
                return int(ModelDir.open(self._settings.output).config["cleaning_rules"])
        return CLEANING_RULES

    @functools.cached_property
    def _extend(self) -> bool | None:
        """The default of --extend-vocab gives way to whatever needs the parent's vocabularies as they are."""
        settings, start = self._settings, self._settings.start
        if start.extend_vocab is not None:
            return start.extend_vocab
        is_bound = settings.teacher.teacher_model or start.keep_optimizer_state or start.params
        return None if start.finetune and not is_bound and (not self._info or self._info.recipe["extended"]) else False

    def _tokens_of_the_run(self) -> set[str] | None:
        # A resume writes a damaged vocabulary again.
        with contextlib.suppress(UserError):
            path = Path(self._settings.output, vocabulary_name("trg"))
            return set(read_tokens(path)) if self._settings.start.is_resumed else None
        return None

    @functools.cached_property
    def _corpus_options(self) -> CorpusOptions:
        """A run keeps what --subword auto has decided for it."""
        settings = self._settings
        is_raw = Path(settings.output, SUBWORD_MODEL_NAME).exists() if settings.start.is_resumed else None
        return with_subwords_decided(settings.corpus_in_use, self._texts, False if self._inherited else is_raw)

    def _subwords_of_the_run(self) -> Subwords | None:
        """A run whose encoded data is lost keeps its subwords, which another SentencePiece might learn differently."""
        path = Path(self._settings.output, SUBWORD_MODEL_NAME)
        return Subwords.read(path) if self._settings.start.is_resumed and path.exists() else None

    @functools.cached_property
    def _files(self) -> TextFiles:
        return with_fields(self._named_files, self._builder.tokenizers, self._settings.corpus.preference_loss)

    @functools.cached_property
    def _named_files(self) -> TextFiles:
        stack = contextlib.ExitStack()
        weakref.finalize(self, stack.close)
        return stack.enter_context(text_files(self._settings))

    @functools.cached_property
    def _texts(self) -> list[ParallelText]:
        return self._files.training()

    @functools.cached_property
    def _builder(self) -> TextBuilder:
        settings = self._settings
        has_conversations = bool(self._parent and self._parent.source.is_pretrained) and (
            MESSAGES in self._info.recipe["fields"] if self._info else self._named_files.has_conversations
        )
        start = dataclasses.replace(settings.start, extend_vocab=self._extend)
        settings = dataclasses.replace(
            settings, start=start, languages=languages_for(settings.languages, has_conversations)
        )
        return text_family(self._parent.source if self._parent else None).builder(settings, self._parent)

    @functools.cached_property
    def _teachers(self) -> Teachers | None:
        return Teachers(self._settings) if self._settings.teacher.teacher_model else None

    @functools.cached_property
    def _info(self) -> TextInfo | None:
        """The ``data.json`` of --prepared-data, if that is given."""
        if not (name := self._settings.prepared.prepared_data):
            return None
        with unchanging(Path(name)):
            return TextInfo.read(Path(name), self._settings.task)

    @functools.cached_property
    def _validation(self) -> ParallelText | None:
        """The validation text, or None where it is held out of the training text."""
        tag_side = self._info.recipe["language_tag"] if self._info else self._settings.corpus.language_tag
        return self._files.validation(self._settings.validation, tag_side)

    @functools.cached_property
    def _inherited(self) -> Tokenizers | None:
        if self._teachers and self._settings.takes_vocabulary_of_teacher:
            return self._teachers.tokenizers_for_student(self._settings)
        return self._builder.tokenizers

    def _check_prepared(self, info: TextInfo) -> None:
        settings, folder = self._settings, Path(str(self._settings.prepared.prepared_data))
        info.check_tokenizers(folder, self._inherited)
        _check_against_flags(info, settings, bool(self._parent and self._parent.source.is_pretrained))
        if not (self._validation or info.held_out_files):
            raise UserError(
                f"{folder} was prepared without --validation-size, so --validation-{settings.data_names[0]} is "
                "required, or --validation-corpus."
            )
        self._check_counts(len(info.corpora), info.factor_counts)
        info.check_languages(folder, settings.languages.directions)

    def _check_counts(self, corpora: int, factor_counts: Sequence[int]) -> None:
        settings = self._settings
        if len(settings.sampling.corpus_weights) not in (0, corpora):
            raise UserError(f"--corpus-weights needs one weight for each of the {corpora} corpora.")
        if len(settings.languages.directions) not in (1, corpora):
            raise UserError(f"--source-lang and --target-lang take one language, or one for each of {corpora} corpora.")
        for number, (side, count) in enumerate(zip(SIDES, factor_counts, strict=True)):
            if self._validation and (given := len(settings.validation.factors[number])) != count:
                raise UserError(
                    f"The training data has {count} {side} factors, but --validation-{side}-factors gives {given}."
                )
            if (parent := self._builder.tokenizers) and (wanted := parent.factor_counts[number]) != count:
                raise UserError(
                    f"The training data has {count} {side} factors, but {settings.start.finetune} has {wanted}."
                )


def _check_against_flags(info: TextInfo, settings: TextSettings, is_pretrained: bool) -> None:
    wanted = settings_of(settings.corpus_in_use)
    for name in _GIVEN_FILES:
        # The prepared folder's own files may be named.
        if set(info.codec_files.values()) >= set(wanted[name] if isinstance(wanted[name], list) else [wanted[name]]):
            del wanted[name]
    if settings.given("max_seq_len") and wanted["max_seq_len"] != (stored := info.recipe["max_seq_len"]):
        message = "--max-seq-len is %s as in the prepared data, not %s. Only prepare_data can change it."
        logger.warning(message, as_typed(stored), as_typed(wanted["max_seq_len"]))
    if settings.start.finetune or settings.given("max_seq_len"):
        del wanted["max_seq_len"]
    if settings.corpus.subwords.subword == "auto":
        del wanted["subword"]
        if not (info.raw_text or settings.given("subword_vocab_size")):
            del wanted["subword_vocab_size"]
    if not info.recipe["end_of_prepending_tag"]:
        # The encoded text is the same with it and without.
        del wanted["end_of_prepending_tag"]
    if not settings.corpus.shared_vocab and settings.shares_vocabulary:
        # It is implied, and checked below.
        del wanted["shared_vocab"]
    problems = contradictions(info.recipe, wanted, settings)
    if info.recipe["preference_loss"] and not settings.corpus.preference_loss:
        problems.append(f"it has rejected translations, which need --preference-loss {info.recipe['preference_loss']}")
    if (
        settings.model.ties_embeddings
        and not is_pretrained
        and len({info.codec_files[vocabulary_name(side)] for side in ("src", "trg")}) > 1
    ):
        problems.append(
            f"--weight-tying-type {settings.model.weight_tying_type} needs data prepared with --shared-vocab "
            "(trg_softmax does not)"
        )
    refuse_contradictions(str(settings.prepared.prepared_data), problems)

"""The text that the flags name, and the prepare_data command for it. It loads torch only to read a parent model."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.config.reading import input_paths
from sockeye_like.data.text.parallel_text import TextFiles
from sockeye_like.data.text.preparing import prepare_corpus
from sockeye_like.data.text.tmx_migration import as_the_run_read_them
from sockeye_like.data.text.tokenization import with_subwords_decided
from sockeye_like.families.table import text_family
from sockeye_like.families.text.options import TextSettings
from sockeye_like.process.pipes import copies_of_pipes
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME
from sockeye_like.tasks.options import TextPrepareSettings
from sockeye_like.tokenizers.options import CONVERSATION, LanguageOptions
from sockeye_like.tokenizers.tokenizer import REJECTED, Tokenizers

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def text_files(settings: TextSettings | TextPrepareSettings) -> Iterator[TextFiles]:
    corpus = settings.corpus
    paths = [*corpus.source, *corpus.target, *corpus.corpus, *corpus.factors.files[0], *corpus.factors.files[1]]
    with copies_of_pipes([*paths, *input_paths(settings.validation)]) as copies:
        files = TextFiles(corpus, settings.languages.directions, "source" in settings.data_names, copies)
        if isinstance(settings, TextSettings) and settings.start.is_resumed:
            files = as_the_run_read_them(files, Path(settings.output, STATE_FOLDER_NAME, "data"), settings.task)
        yield files


def languages_for(options: LanguageOptions, has_conversations: bool) -> LanguageOptions:
    """A corpus of conversations needs no prompt."""
    return dataclasses.replace(options, prompt=CONVERSATION) if has_conversations and not options.prompt else options


def with_fields(files: TextFiles, inherited: Tokenizers | None, preference_loss: str | None) -> TextFiles:
    fields = [*(inherited.source.fields if inherited else ()), *([REJECTED] if preference_loss else ())]
    return dataclasses.replace(files, fields=fields)


def prepare_and_report(settings: TextPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    """Runs the prepare_data command. Returns a summary and warnings."""
    inherited = None
    with text_files(settings) as files:
        if settings.finetune:
            parent = ModelDir.open_for_training(settings.finetune)
            languages = languages_for(settings.languages, parent.is_pretrained and files.has_conversations)
            inherited = text_family(parent).tokenizers_for_corpus(
                parent, languages, settings.task, settings.extend_vocab
            )
        files = with_fields(files, inherited, settings.corpus.preference_loss)
        texts = files.training()
        logger.info("Reading %s.", ", ".join(text.name for text in texts))
        info = prepare_corpus(
            texts,
            with_subwords_decided(settings.corpus_in_use, texts, False if inherited else None),
            folder,
            validation=files.validation(settings.validation, settings.corpus.language_tag),
            inherited=inherited,
            extend=settings.extend_vocab,
            seed=settings.seed,
            processes=settings.max_processes,
            show_progress=not settings.log.quiet,
        )
    warnings = info.statistics.warnings("Training data") + info.read_tokenizers(folder, inherited).warnings()
    return info.summary(folder), info.warnings + warnings

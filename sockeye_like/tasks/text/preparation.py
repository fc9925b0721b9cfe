"""The text that the flags name, and the prepare_data command for it. It loads torch only to read a parent model."""

import contextlib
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


def prepare_and_report(settings: TextPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    """Runs the prepare_data command. Returns a summary and warnings."""
    inherited = None
    if settings.finetune:
        parent = ModelDir.open_for_training(settings.finetune)
        inherited = text_family(parent).tokenizers_for_corpus(
            parent, settings.languages, settings.task, settings.extend_vocab
        )
    with text_files(settings) as files:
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

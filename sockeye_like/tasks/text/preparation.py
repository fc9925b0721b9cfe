"""The text that the flags name, and the prepare_data command for it. It loads torch only to read a parent model."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path

from sockeye_like.config.reading import input_paths
from sockeye_like.data.prepared_folder import unless_unusable
from sockeye_like.data.tables.formats import TMX, format_of
from sockeye_like.data.text.parallel_text import TextFiles, fingerprint_of
from sockeye_like.data.text.prepared import TextInfo
from sockeye_like.data.text.preparing import prepare_corpus
from sockeye_like.families.table import text_family
from sockeye_like.families.text.options import TextSettings
from sockeye_like.process.pipes import copies_of_pipes
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.storage.run_settings import STATE_FOLDER_NAME
from sockeye_like.tasks.options import TextPrepareSettings

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def text_files(settings: TextSettings | TextPrepareSettings) -> Iterator[TextFiles]:
    corpus, own = settings.corpus, settings.validation
    paths = [*corpus.source, *corpus.target, *corpus.corpus, *corpus.factors.files[0], *corpus.factors.files[1]]
    with copies_of_pipes([*paths, *input_paths(own)]) as copies:
        files = TextFiles(corpus, settings.languages.directions, "source" in settings.data_names, copies)
        is_resumed = isinstance(settings, TextSettings) and settings.start.is_resumed
        if is_resumed and any(format_of(path, copies.get(path)) is TMX for path in corpus.corpus):
            # A run that began on the text without its inline codes goes on with that.
            bare = dataclasses.replace(files, keeps_codes=False)
            with unless_unusable(scratch := Path(str(settings.output), STATE_FOLDER_NAME, "data")):
                if TextInfo.read(scratch, settings.task).text == fingerprint_of(bare.training()):
                    files = bare
        yield files


def prepare_and_report(settings: TextPrepareSettings, folder: Path) -> tuple[list[str], list[str]]:
    """For the prepare_data command. Returns a summary and warnings."""
    inherited = None
    if settings.finetune:
        parent = ModelDir.open_for_training(settings.finetune)
        inherited = text_family(parent).tokenizers_for_corpus(
            parent, settings.languages, settings.task, settings.extend_vocab
        )
    with text_files(settings) as files:
        texts = files.training()
        logger.info("Reading %s.", ", ".join(text.name for text in texts))
        manifest = prepare_corpus(
            texts,
            settings.corpus_in_use,
            folder,
            validation=files.validation(settings.validation, settings.corpus.language_tag),
            inherited=inherited,
            extend=settings.extend_vocab,
            seed=settings.seed,
            processes=settings.max_processes,
            show_progress=not settings.log.quiet,
        )
    warnings = manifest.statistics.warnings("Training data") + manifest.read_tokenizers(folder, inherited).warnings()
    return manifest.summary(folder), manifest.warnings + warnings

"""The lexicon command."""

import logging
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from sockeye_like.cli import Invocation
from sockeye_like.cli.options import LexiconSettings
from sockeye_like.config.reading import input_paths
from sockeye_like.core.errors import UserError
from sockeye_like.data.corpus import ParallelCorpus
from sockeye_like.data.tables.formats import read_plain_lines
from sockeye_like.data.text.encoding import encode_rows, row_chunks
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.data.text.parallel_text import TextFiles
from sockeye_like.families.text.family import TextFamily
from sockeye_like.inference.text.loading import NO_SOURCE, read_lexicon, read_model
from sockeye_like.inference.text.shortlists import Lexicon, learn_lexicon
from sockeye_like.process.pipes import copies_of_pipes
from sockeye_like.storage.outputs import writing_lines
from sockeye_like.tokenizers.tokenizer import Tokenizer, Tokenizers

logger = logging.getLogger(__name__)


def run(settings: LexiconSettings, invocation: Invocation) -> None:
    is_inspection = settings.action == ("inspect",)
    invocation.guard.add_inputs([sys.stdin] if is_inspection else [])
    (_inspect if is_inspection else _create)(settings, read_model(settings.model, settings.languages))


def _create(settings: LexiconSettings, model: TextFamily) -> None:
    output = str(settings.output)
    if settings.action == ("create-block",):
        lexicon = Lexicon.blocking(str(settings.input), settings.encoding, model.tokenizers)
    elif not model.config.shape.has_source:
        raise UserError(NO_SOURCE)
    elif settings.input:
        lexicon = Lexicon.of_aligner_table(settings.input, settings.encoding, model.tokenizers, settings.k)
    else:
        lexicon = learn_lexicon(_encoded_text(settings, model), model.tokenizers, settings.k)
    lexicon.write(output)
    content = f"{len(lexicon.table):,} blocked tokens" if lexicon.is_blocklist else f"a top-{settings.k} lexicon"
    logger.info("Wrote %s to %s. Give it to translate with --restrict-lexicon.", content, output)


def _inspect(settings: LexiconSettings, model: TextFamily) -> None:
    """Show the tokens of each line of standard input, and those that its translation may have."""
    lexicon, (source, target) = read_lexicon(str(settings.lexicon), model, settings.k), model.tokenizers
    with writing_lines(None) as write:
        for tokens in filter(None, map(source.splitter.split, read_plain_lines(None, settings.encoding))):
            ids = source.vocabulary.encode(tokens)
            allowed = np.flatnonzero(lexicon.allowed(ids)).tolist()
            write([f"Input:  {_listed(tokens, ids)}"])
            write([f"Output: {_listed(target.vocabulary.decode(allowed), allowed)}", ""])


def _listed(tokens: Sequence[str], ids: Sequence[int]) -> str:
    return f"n={len(tokens)} " + " ".join(f"{token}({index})" for token, index in zip(tokens, ids, strict=True))


def _encoded_text(settings: LexiconSettings, model: TextFamily) -> Iterator[ParallelCorpus]:
    tag_side, limits = model.config.language_tag, model.config.shape.max_lengths
    options = CorpusOptions(
        source=settings.source, target=settings.target, corpus=settings.corpus, columns=settings.columns,
        encoding=settings.encoding, language_tag=tag_side,
    )  # fmt: skip
    without_factors = Tokenizers(*(Tokenizer(side.splitter, side.vocabulary) for side in model.tokenizers))
    direction = model.config.traits.with_languages(settings.languages).direction
    with copies_of_pipes(input_paths(settings)) as copies:
        for text in TextFiles(options, [direction], copies=copies).training():
            for rows in row_chunks(text.rows()):
                yield encode_rows(rows, without_factors, limits, bool(tag_side))[0]

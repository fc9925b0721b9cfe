"""Telling raw text from text that another tool has tokenized, which decides ``--subword auto``."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Sequence

import regex

from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.data.text.parallel_text import ParallelText

_ROWS_SAMPLED = 5000
_SUBWORD_MARK = regex.compile(r"\S@@( |$)|(^| )▁")
_ATTACHED = regex.compile(r"[\p{L}\p{M}]([.,!?;:।؟،]( |$)|[。，！？、])")
_DETACHED = regex.compile(r" [.,!?;:।؟،。，！？、]( |$)")
#: Below this share of the lines, marks or punctuation tell nothing.
_TELLING_SHARE = 0.05
#: Where "words" are longer than this on average, the script has no spaces.
_LONGEST_MEAN_WORD = 15
_LEAST_WORDS_SEEN_ONCE = 500


class Form(enum.Enum):
    RAW = "raw"
    #: Also symbols that need no splitting, such as digits or phones
    TOKENIZED = "tokenized"
    SUBWORDS = "split into subwords, with @@ or ▁"


def form_of(lines: Sequence[str]) -> Form:
    marked, attached, detached = (
        sum(1 for line in lines if pattern.search(line)) for pattern in (_SUBWORD_MARK, _ATTACHED, _DETACHED)
    )
    if marked > _TELLING_SHARE * len(lines):
        return Form.SUBWORDS
    if max(attached, detached) > _TELLING_SHARE * len(lines):
        return Form.RAW if attached > detached else Form.TOKENIZED
    # Without punctuation, as in titles or in Thai, raw text shows in its endless words.
    words = collections.Counter(word for line in lines for word in line.split())
    is_unspaced = sum(map(len, lines)) > _LONGEST_MEAN_WORD * words.total()
    is_open = sum(count == 1 and any(map(str.isupper, word)) for word, count in words.items()) >= _LEAST_WORDS_SEEN_ONCE
    return Form.RAW if words and (is_unspaced or is_open) else Form.TOKENIZED


def forms_of(texts: Sequence[ParallelText]) -> set[Form]:
    """Those of every side of every text."""
    # The fingerprint comes first, since it refuses a file that is no text.
    sizes = [min(text.fingerprint.lines, _ROWS_SAMPLED) for text in texts]
    samples = (
        list(itertools.islice(filter(text.is_whole, text.rows()), size))
        for text, size in zip(texts, sizes, strict=True)
    )
    return {form_of(lines) for rows in samples for side in (0, 1) if any(lines := [row[side] for row in rows])}


def with_subwords_decided(
    options: CorpusOptions, texts: Sequence[ParallelText], is_raw: bool | None = None
) -> CorpusOptions:
    """Returns options without ``auto``. Unless `is_raw` says so, the text and the flags decide."""
    if options.subwords.subword != "auto":
        return options
    if options.subwords.subword_model or options.is_for_whole_tokens:
        is_raw = False
    elif is_raw is None:
        forms, is_asked = forms_of(texts), options.given("subword_vocab_size") or options.byte_fallback
        is_raw = Form.SUBWORDS not in forms and (Form.RAW in forms or bool(is_asked))
    subwords = dataclasses.replace(options.subwords, subword="unigram" if is_raw else "none")
    has_bytes = is_raw and (options.byte_fallback or not options.given("byte_fallback"))
    return dataclasses.replace(options, subwords=subwords, byte_fallback=has_bytes)

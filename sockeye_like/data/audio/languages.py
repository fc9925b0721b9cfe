"""Which language each recording is in. The recordings of one manifest with one entry in its column form a group."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from sockeye_like.core.errors import UserError


class Group(NamedTuple):
    #: The number of the manifest, from 0
    corpus: int
    #: Empty where it is unknown
    language: str


def count_corpora(groups: Sequence[Group]) -> int:
    return groups[-1].corpus + 1


def for_each_corpus(given: Sequence[str], count: int) -> Sequence[str]:
    if len(set(given)) < 2:
        return [next(iter(given), "")] * count
    if len(given) != count:
        raise UserError(f"--source-lang takes one language, or one for each of the {count} manifests.")
    return given


def told(groups: Sequence[Group], given: Sequence[str]) -> list[Group]:
    """Applies ``--source-lang``. Where a manifest's column has several languages, it is only for the blank cells."""
    flags, named = for_each_corpus(given, count_corpora(groups)), _languages_by_corpus(groups)
    return [
        Group(corpus, language or flags[corpus])
        if len(named[corpus]) > 1
        else Group(corpus, flags[corpus] or next(iter(named[corpus]), ""))
        for corpus, language in groups
    ]


def as_in_training(validation: Sequence[Group], training: Sequence[Group]) -> list[Group]:
    """A group that names none of the run's languages takes that of its training manifest, or the only one."""
    known, named = {language for _, language in training} - {""}, _languages_by_corpus(training)
    is_parallel = count_corpora(validation) == count_corpora(training)
    return [
        Group(corpus, next(iter(choices)) if language not in known and len(choices) == 1 else language)
        for corpus, language in validation
        for choices in [named[corpus] if is_parallel else known]
    ]


def _languages_by_corpus(groups: Sequence[Group]) -> dict[int, set[str]]:
    named = collections.defaultdict[int, set[str]](set)
    for corpus, language in groups:
        named[corpus] |= {language} - {""}
    return named

"""Scores of outputs against references, from 0 to 100. Error rates can pass 100.

Each is a function of numbers that add up over the lines, which serves a corpus, a sentence and resampling alike.
"""

import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray
from sacrebleu.tokenizers.tokenizer_char import TokenizerChar
from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

from sockeye_like.core.languages import UNSPACED_LANGUAGES, plain_code, unspaced_characters

_LINES_SAMPLED = 1000
#: In a corpus of several languages, this many lines without spaces would already go unscored.
_UNSPACED_SHARE = 0.2
_NOT_HAN = regex.compile(r"[^\p{Han}]")
_ATTACHED, _DETACHED = (regex.compile(rf"{before}[.,!?;:।؟،](\s|$)") for before in (r"[\p{L}\p{M}]", r"\s"))
_SHUFFLES, _RESAMPLES = 10_000, 1000
#: A quadratic metric takes seconds for a line of this length.
MOST_CHARACTERS = 250_000
Lines = Sequence[str]


@dataclass(frozen=True)
class CorpusMetric:
    #: From one output, its references and, if it `needs_sources`, its source to that line's numbers
    count: Callable[..., Sequence[float]]
    #: From their sums to the score
    score: Callable[[Sequence[float]], float]
    #: Gives sacrebleu's signature, once something has been counted
    signature: Callable[[], object] | None = None
    #: Puts spaces between the words of a script that has none
    split: Callable[[str], str] = str
    needs_sources: bool = False
    #: What ranks the outputs for one line, where `score` would be 0 for too many
    ranking_score: Callable[[Sequence[float]], float] | None = None

    def counts(self, hypotheses: Lines, references: Sequence[Lines], sources: Lines = ()) -> NDArray[np.float64]:
        """The numbers of each line, a row each. `references` holds one list of lines for each reference."""
        hypotheses, *references = ([self.split(composed(line)) for line in text] for text in (hypotheses, *references))
        columns = hypotheses, zip(*references, strict=True), *([map(composed, sources)] * self.needs_sources)
        return np.array([self.count(*line) for line in zip(*columns, strict=True)], np.float64)

    def __call__(self, hypotheses: Lines, references: Lines, sources: Lines = ()) -> float:
        return self.score(self.counts(hypotheses, [references], sources).sum(0).tolist())

    def of_candidates(self, hypotheses: Lines, reference: str, source: str) -> list[float]:
        """A score for each of several outputs for one line."""
        counts = self.counts(hypotheses, [[reference] * len(hypotheses)], [source] * len(hypotheses))
        return list(map(self.ranking_score or self.score, counts.tolist()))


def from_sacrebleu(metric: Any, split: Callable[[str], str] = str) -> CorpusMetric:
    """This calls the two private methods that sacrebleu's own significance tests use."""

    def count(hypothesis: str, references: Lines) -> Any:
        return metric._extract_corpus_statistics([hypothesis], [[reference] for reference in references])[0]

    def score(sums: Sequence[float]) -> float:
        return float(metric._compute_score_from_stats(list(sums)).score)

    return CorpusMetric(count, score, metric.get_signature, split)


def percentage(sums: Sequence[float]) -> float:
    """The score of a metric whose two numbers are a part and a whole."""
    return 100 * sums[0] / max(1, sums[1])


def choose_tokenizer(references: Sequence[str], language: str | None = None, is_raw: bool | None = None) -> str:
    """The name of the sacrebleu tokenizer that suits the text. Where `is_raw` is unknown, the punctuation tells."""
    if language and plain_code(language) in UNSPACED_LANGUAGES:
        return "zh" if plain_code(language) == "zh" else "char"
    sample = references[:: len(references) // _LINES_SAMPLED + 1]
    # Text that another tool has split into words has a space for every two or three characters.
    unspaced = [line for line in sample if 2 * unspaced_characters(line) > sum(map(str.isalpha, line))]
    text = " ".join(unspaced)
    is_split = not is_raw and 5 * (len(text.split()) - len(unspaced)) > unspaced_characters(text)
    if len(unspaced) > _UNSPACED_SHARE * len(sample) and not is_split:
        # The tokenizer zh leaves kana and Thai unsplit.
        others = unspaced_characters("".join(_NOT_HAN.findall(text)))
        return "char" if others > 0.1 * unspaced_characters(text) else "zh"
    if is_raw is None:
        text = "\n".join(sample)
        is_raw = len(_ATTACHED.findall(text)) > len(_DETACHED.findall(text))
    return "13a" if is_raw else "none"


def word_splitter(tokenizer: str) -> Callable[[str], str]:
    """A function that adds spaces to a script without any, for the metrics that count words."""
    splitters: dict[str, Callable[[], Callable[[str], str]]] = {"zh": TokenizerZh, "char": TokenizerChar}
    return splitters[tokenizer]() if tokenizer in splitters else str


def composed(line: str) -> str:
    return unicodedata.normalize("NFC", line)


def word_count(tokenize: str) -> Callable[[str], int]:
    split = word_splitter(tokenize)
    return lambda line: len(split(composed(line)).split())


def length_ratio(hypotheses: Lines, references: Lines, tokenize: str = "none") -> float:
    pairs, count = zip(hypotheses, references, strict=True), word_count(tokenize)
    return statistics.fmean(count(hypothesis) / max(1, count(reference)) for hypothesis, reference in pairs)


def confidence_interval(metric: CorpusMetric, counts: NDArray[np.float64]) -> tuple[float, float]:
    """The middle 95% of the scores of test sets that are drawn from these lines with replacement."""
    random, lines = np.random.default_rng(0), len(counts)
    draws = (np.bincount(random.integers(lines, size=lines), minlength=lines) for _ in range(_RESAMPLES))
    low, high = np.quantile([metric.score((draw @ counts).tolist()) for draw in draws], [0.025, 0.975])
    return float(low), float(high)


def paired_p_value(metric: CorpusMetric, baseline: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """Approximate randomization: how often swapping the two systems' lines at random leaves as wide a gap."""
    baseline_sums, other_sums, change = baseline.sum(0), other.sum(0), other - baseline

    def gap(moved: NDArray[np.float64]) -> float:
        return abs(metric.score((baseline_sums + moved).tolist()) - metric.score((other_sums - moved).tolist()))

    # A tie counts, or two equal systems would differ significantly.
    observed = gap(np.zeros_like(baseline_sums)) - 1e-9
    random = np.random.default_rng(0)
    as_wide = sum(gap((random.random(len(baseline)) < 0.5) @ change) >= observed for _ in range(_SHUFFLES))
    return (as_wide + 1) / (_SHUFFLES + 1)

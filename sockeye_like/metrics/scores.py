"""Scores of outputs against references, from 0 to 100. Error rates can pass 100.

Each is a function of numbers that add up over the lines, which serves a corpus, a sentence and resampling alike.
"""

import collections
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import regex
import sacrebleu
from numpy.typing import NDArray
from sacrebleu.tokenizers.tokenizer_char import TokenizerChar
from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

from sockeye_like.core.languages import UNSPACED_LANGUAGES, plain_code, unspaced_characters
from sockeye_like.metrics.ter import TER

_LINES_SAMPLED = 1000
#: In a corpus of several languages, this many lines without spaces would already go unscored.
_UNSPACED_SHARE = 0.2
_NOT_HAN = regex.compile(r"[^\p{Han}]")
_ATTACHED, _DETACHED = (regex.compile(rf"{before}[.,!?;:।؟،](\s|$)") for before in (r"[\p{L}\p{M}]", r"\s"))


def choose_tokenizer(references: Sequence[str], language: str | None = None, is_raw: bool | None = None) -> str:
    """One of sacrebleu's names. Where `is_raw` is unknown, the punctuation tells."""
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
    """For TER, ROUGE and WER, which count what lies between spaces. It adds spaces where a script has none."""
    splitters: dict[str, Callable[[], Callable[[str], str]]] = {"zh": TokenizerZh, "char": TokenizerChar}
    return splitters[tokenizer]() if tokenizer in splitters else str


Lines = Sequence[str]
_SHUFFLES, _RESAMPLES = 10_000, 1000


@dataclass(frozen=True)
class CorpusMetric:
    #: From one output and its references to that line's numbers
    count: Callable[[str, Lines], Sequence[float]]
    #: From their sums to the score
    score: Callable[[Sequence[float]], float]
    #: sacrebleu's, once something has been counted
    signature: Callable[[], object] | None = None
    #: Puts spaces between the words of a script that has none
    split: Callable[[str], str] = str

    def counts(self, hypotheses: Lines, references: Sequence[Lines]) -> NDArray[np.float64]:
        """(lines, numbers). `references` holds one list of lines for each reference."""
        hypotheses, *references = ([self.split(composed(line)) for line in own] for own in (hypotheses, *references))
        lines = zip(hypotheses, zip(*references, strict=True), strict=True)
        return np.array([self.count(hypothesis, own) for hypothesis, own in lines], np.float64)

    def __call__(self, hypotheses: Lines, references: Lines) -> float:
        return self.score(self.counts(hypotheses, [references]).sum(0).tolist())


def corpus_metrics(tokenize: str, bleu_floor: float | None = None) -> dict[str, CorpusMetric]:
    """Without `bleu_floor`, BLEU is smoothed as sacrebleu does by default."""
    floor: dict[str, Any] = {"smooth_method": "floor", "smooth_value": bleu_floor, "effective_order": True}
    split = word_splitter(tokenize)
    return {
        "bleu": _from_sacrebleu(sacrebleu.BLEU(tokenize=tokenize, force=True, **({} if bleu_floor is None else floor))),
        "chrf": _from_sacrebleu(sacrebleu.CHRF()),
        "ter": _from_sacrebleu(TER(), split),
        "rouge1": CorpusMetric(partial(_best_f_score, partial(_common_ngrams, 1)), _percentage, split=split),
        "rouge2": CorpusMetric(partial(_best_f_score, partial(_common_ngrams, 2)), _percentage, split=split),
        "rougel": CorpusMetric(partial(_best_f_score, _common_subsequence), _percentage, split=split),
        "wer": CorpusMetric(partial(_fewest_edits, "word"), _percentage, split=split),
        "cer": CorpusMetric(partial(_fewest_edits, "character"), _percentage),
    }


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


def paired_p_value(metric: CorpusMetric, one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """Approximate randomization: how often swapping the two systems' lines at random leaves as wide a gap."""
    ones, others, change = one.sum(0), other.sum(0), other - one

    def gap(moved: NDArray[np.float64]) -> float:
        return abs(metric.score((ones + moved).tolist()) - metric.score((others - moved).tolist()))

    # A tie counts, or two equal systems would differ significantly.
    observed = gap(np.zeros_like(ones)) - 1e-9
    random = np.random.default_rng(0)
    as_wide = sum(gap((random.random(len(one)) < 0.5) @ change) >= observed for _ in range(_SHUFFLES))
    return (as_wide + 1) / (_SHUFFLES + 1)


def _from_sacrebleu(metric: Any, split: Callable[[str], str] = str) -> CorpusMetric:
    """Through the two private methods that sacrebleu's own significance tests use."""

    def count(hypothesis: str, references: Lines) -> Any:
        return metric._extract_corpus_statistics([hypothesis], [[one] for one in references])[0]

    def score(sums: Sequence[float]) -> float:
        return float(metric._compute_score_from_stats(list(sums)).score)

    return CorpusMetric(count, score, metric.get_signature, split)


def _percentage(sums: Sequence[float]) -> float:
    return 100 * sums[0] / max(1, sums[1])


def _fewest_edits(unit: str, hypothesis: str, references: Lines) -> tuple[int, int]:
    """The edits to the nearest reference, and that one's length."""
    import jiwer

    align = jiwer.process_words if unit == "word" else jiwer.process_characters
    found = [align(" ".join(reference.split()), " ".join(hypothesis.split())) for reference in references]
    counts = [(one.substitutions + one.deletions + one.insertions, len(one.references[0])) for one in found]
    return min(counts, key=lambda pair: (pair[0], -pair[1]))


def _best_f_score(
    common: Callable[[Lines, Lines], tuple[int, int]], hypothesis: str, references: Lines
) -> tuple[float, int]:
    """`common` gives the units that two lists of words share, and the units that they have between them."""
    counts = [common(hypothesis.split(), reference.split()) for reference in references]
    return max(2 * shared / max(1, total) for shared, total in counts), 1


def _common_ngrams(order: int, one: Lines, other: Lines) -> tuple[int, int]:
    first, second = (
        collections.Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))
        for words in (one, other)
    )
    return (first & second).total(), first.total() + second.total()


def _common_subsequence(one: Lines, other: Lines) -> tuple[int, int]:
    from rapidfuzz.distance import LCSseq

    return LCSseq.similarity(one, other), len(one) + len(other)

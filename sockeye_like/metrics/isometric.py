"""How far an output's length is from its source's, as matters for subtitles and dubbing."""

import re

from sockeye_like.metrics.scores import CorpusMetric, Lines

_NOT_COUNTED = re.compile("@@|[▁ ]")


def isometric_lc(tokenize: str) -> CorpusMetric:
    """The mean over the lines of the difference in characters, in percent of the source's."""

    def count(hypothesis: str, references: Lines, source: str) -> tuple[float, int]:
        return 100 * abs(characters(hypothesis) - characters(source)) / max(1, characters(source)), 1

    return CorpusMetric(count, lambda sums: sums[0] / max(1, sums[1]), needs_sources=True)


def characters(line: str) -> int:
    """Spaces and the marks of subwords do not count."""
    return len(_NOT_COUNTED.sub("", line))

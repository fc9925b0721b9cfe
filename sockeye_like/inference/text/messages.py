"""The branches of ICU's plural and select messages, which are translated one by one."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import regex

from sockeye_like.core.errors import UserError
from sockeye_like.core.results import Translation
from sockeye_like.inference.text.requests import Request
from sockeye_like.inference.text.retrying import Outcome, Retrier
from sockeye_like.metrics.checks import all_faults
from sockeye_like.tokenizers.markup import parse
from sockeye_like.tokenizers.spans import blanked

#: In a branch, # is the count. The model is shown one that suits the branch, so that it inflects the noun for it.
_COUNTS, _USUAL_COUNT = {"zero": "0", "one": "1", "two": "2", "few": "3"}, "25"
_SELECTOR = regex.compile(r"(\w+)\s*\{$")


def with_their_branches(
    requests: Sequence[Request], retrier: Retrier, after_each_batch: Callable[[float], object] = lambda _: None
) -> list[Outcome]:
    """Translates the branches as lines of their own. Then each message is one span of its line."""
    inner = {index: branches for index, request in enumerate(requests) if (branches := _as_lines(request))}
    translated = iter(with_their_branches(list(itertools.chain(*inner.values())), retrier) if inner else ())
    outer, best, failed = list(requests), dict[int, list[Translation]](), dict[int, Outcome]()
    for index, branches in inner.items():
        outcomes = [next(translated) for _ in branches]
        if errors := [outcome for outcome in outcomes if isinstance(outcome, UserError)]:
            failed[index] = errors[0]
        else:
            best[index] = [outcome[0] for outcome in outcomes if not isinstance(outcome, UserError)]
            outer[index] = _filled(requests[index], [branch.text for branch in best[index]])
    outcomes = [failed.get(index, outcome) for index, outcome in enumerate(retrier.translate(outer, after_each_batch))]
    for index, parts in best.items():
        if not isinstance(outcome := outcomes[index], UserError):
            outcomes[index] = [_as_message(translation, parts) for translation in outcome]
    return outcomes


def _as_lines(request: Request) -> list[Request]:
    """A request for each branch. Required phrases and a prefix are for the sentence around them."""
    branches = []
    for start, end, count in _branches(request):
        text = request.text[start:end]
        # Outside of HTML, the # that begins a line would be a heading's.
        prose = blanked(text, parse(text, is_html=True))
        text = "".join(count if bare == "#" else sign for sign, bare in zip(text, prose, strict=True))
        protected = [_alone(count)] if "#" in prose else []
        branches.append(dataclasses.replace(request, text=text, target_prefix="", constraints=(), protected=protected))
    return branches


def _filled(request: Request, translations: Sequence[str]) -> Request:
    parts, done = [], 0
    for (start, end, count), translation in zip(_branches(request), translations, strict=True):
        given = request.text[start:end]
        translation = (
            regex.sub(_alone(count), "#", translation, count=given.count("#")) if "#" in given else translation
        )
        # A brace that the model has made up would break the message.
        is_sound = all(translation.count(brace) == given.count(brace) for brace in "{}")
        parts += [request.text[done:start], translation if is_sound else given]
        done = end
    return dataclasses.replace(request, text="".join(parts) + request.text[done:])


def _as_message(translation: Translation, branches: Sequence[Translation]) -> Translation:
    # A straight apostrophe before a brace or a # would quote it.
    text = regex.sub(r"(?<=\p{L})'(?=[{#])", "’", translation.text)
    return dataclasses.replace(
        translation, text=text, faults=all_faults(part.faults for part in (translation, *branches))
    )


def _branches(request: Request) -> Iterator[tuple[int, int, str]]:
    """The start and the end of each, and what stands for its count."""
    text = request.text
    for span in parse(text, request.is_html) if "{" in text and not request.is_code else ():
        for start, end in span.branches:
            selector = match[1] if (match := _SELECTOR.search(text[max(0, start - 40) : start])) else ""
            count = selector if selector.isdecimal() else _COUNTS.get(selector, _USUAL_COUNT)
            # It must not be taken for a number of the text's own, or run into one.
            yield start, end, "{#}" if regex.search(r"\d|\w#|#\w", text[start:end]) else count


def _alone(count: str) -> str:
    return rf"(?<!\d|\d[.,]){regex.escape(count)}(?![.,]?\d)" if count.isdecimal() else regex.escape(count)

"""The branches of ICU's plural and select messages, which are translated one by one."""

import dataclasses
from collections.abc import Iterator, Sequence

import regex

from sockeye_like.inference.text.requests import Request
from sockeye_like.tokenizers.markup import parse
from sockeye_like.tokenizers.spans import blanked

#: In a branch, # is the count. The model is shown one that suits the branch, so that it inflects the noun for it.
_COUNTS, _USUAL_COUNT = {"zero": "0", "one": "1", "two": "2", "few": "3"}, "25"
_SELECTOR = regex.compile(r"(\w+)\s*\{$")


def branches_of(request: Request) -> list[Request]:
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


def with_branches(request: Request, translations: Sequence[str]) -> Request:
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


def with_plain_apostrophes(message: str) -> str:
    """A straight one before a brace or a # would quote it."""
    return regex.sub(r"(?<=\p{L})'(?=[{#])", "’", message)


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

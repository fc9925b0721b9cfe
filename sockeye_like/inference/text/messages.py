"""The branches of ICU's plural and select messages, which are translated one by one."""

import dataclasses
from collections.abc import Sequence

from sockeye_like.inference.text.requests import Request
from sockeye_like.tokenizers.markup import parse
from sockeye_like.tokenizers.spans import blanked

#: In a branch, # is the number. It is protected as a placeholder.
_COUNT = "{#}"


def branches_of(request: Request) -> list[Request]:
    """A request for each branch. Phrases and prefixes are for the sentence around them."""
    branches = []
    for start, end in _places(request):
        text = request.text[start:end]
        prose = blanked(text, parse(text, request.is_html))
        text = "".join(_COUNT if bare == "#" else sign for sign, bare in zip(text, prose, strict=True))
        branches.append(dataclasses.replace(request, text=text, target_prefix="", constraints=()))
    return branches


def with_branches(request: Request, translations: Sequence[str]) -> Request:
    parts, done = [], 0
    for (start, end), translation in zip(_places(request), translations, strict=True):
        # A brace that the model has made up would break the message.
        if any(
            translation.count(brace) - translation.count(_COUNT) != request.text.count(brace, start, end)
            for brace in "{}"
        ):
            translation = request.text[start:end]
        parts += [request.text[done:start], translation.replace(_COUNT, "#")]
        done = end
    return dataclasses.replace(request, text="".join(parts) + request.text[done:])


def _places(request: Request) -> list[tuple[int, int]]:
    if request.is_code or "{" not in request.text:
        return []
    return [branch for span in parse(request.text, request.is_html) for branch in span.branches]

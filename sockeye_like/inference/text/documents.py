"""From the lines of a Markdown or HTML file to what is translated as one: a wrapped sentence, an element, or code."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import regex

from sockeye_like.inference.text.requests import Request

_CODE = {"fence", "code_block", "front_matter", "math_block", "math_block_label"}
#: The line that opens or closes a box or a tab in MkDocs and Docusaurus, an alert on GitHub, or a template's tag
_DIRECTIVE = regex.compile(r"[ >]*+(?:(?::{3,}|!!!|\?\?\?\+?|===) *[\w\"].*|:{3,}|\[!\w+\]|\{[{%].*[}%]\}) *")
#: A line break that stays: a hard one, one after a line without letters, one between sentences, or one before a
#: footnote or a definition
_KEPT_BREAK = regex.compile(
    r"(?<=  |\\)\n|\A\P{L}*\n|(?<=[\p{Sentence_Terminal}:][\p{Pe}\p{Pf}\"*_]{0,8}) ?\n(?! *\p{Ll})|\n *(?:\[\^.*\])?: "
)
#: A link whose text is also the name of its target
_SHORT_LINK = regex.compile(r"(`++).*?\1(*SKIP)(*FAIL)|(?<![\]\\\w])\[([^\[\]]{1,200})\](?:\[\]|(?![(\[:]))")


def document_reader(name: str | None) -> Callable[[Sequence[str]], Iterator[Request]] | None:
    readers = {".md": _markdown, ".markdown": _markdown, ".html": _html, ".htm": _html}
    return readers.get(Path(name or "").suffix.lower())


def _html(lines: Sequence[str]) -> Iterator[Request]:
    yield from [Request("\n".join(lines), 1, is_html=True)] if lines else ()


def _markdown(lines: Sequence[str]) -> Iterator[Request]:
    from markdown_it import MarkdownIt
    from markdown_it.common.utils import normalizeReference
    from mdit_py_plugins.admon import admon_plugin
    from mdit_py_plugins.dollarmath import dollarmath_plugin
    from mdit_py_plugins.front_matter import front_matter_plugin

    parser = MarkdownIt().enable("table").disable("inline")
    parser.use(front_matter_plugin).use(dollarmath_plugin, allow_blank_lines=False).use(admon_plugin)
    requests = {row: Request(text, row + 1, is_code=bool(_DIRECTIVE.fullmatch(text))) for row, text in enumerate(lines)}
    found: dict[str, dict[str, object]] = {"references": {}}
    # The parser would begin a line after a lone carriage return.
    for token in parser.parse("\n".join(lines).replace("\r", " "), found):
        rows = range(len(lines))[slice(*token.map or [0])]
        if token.type in _CODE:
            requests |= {row: Request(lines[row], row + 1, is_code=True) for row in rows}
        elif token.type == "html_block":
            text = "\n".join(requests.pop(row).text for row in rows)
            requests[rows[0]] = Request(text, rows[0] + 1, is_html=True)
        elif token.type == "inline" and len(parts := token.content.split("\n")) == len(rows):
            first = rows[0]
            for row, before, text in zip(rows[1:], parts, parts[1:], strict=False):
                if requests[first].is_code or requests[row].is_code or _KEPT_BREAK.search(f"{before}\n{text}"):
                    first = row
                else:
                    del requests[row]
                    requests[first] = Request(f"{requests[first].text.rstrip(' ')} {text.lstrip(' ')}", first + 1)

    def spelled_out(link: "regex.Match[str]") -> str:
        return f"[{link[2]}][{link[2]}]" if normalizeReference(link[2]) in found["references"] else link[0]

    for _, request in sorted(requests.items()):
        is_prose = not (request.is_code or request.is_html)
        yield (
            Request(_SHORT_LINK.sub(spelled_out, request.text), request.line, is_markdown=True) if is_prose else request
        )

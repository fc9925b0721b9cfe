import random

import pytest
from markdown_it import MarkdownIt

from sockeye_like.inference.text.documents import document_reader


def markdown(text):
    """Code is in capitals."""
    requests = document_reader("Page.MD")(text.split("\n"))
    return [request.text.upper() if request.is_code else request.text for request in requests]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("one\ntwo,\n  three.\nFour e.g.\nfive", ["one two, three.", "Four e.g. five"]),
        ("> - one\n>   two\n> - three\nfour", ["> - one two", "> - three four"]),
        ("one\ntwo  \nthree\\\nfour", ["one two  ", "three\\", "four"]),
        ("one\ntwo\n===\n# three\nfour", ["one two", "===", "# three", "four"]),
        ("a | b\n--|--\nc | d\ne | f", ["a | b", "--|--", "c | d", "e | f"]),
        ("[^1]: one a\n[^2]: two b\nterm\n: meaning", ["[^1]: one a", "[^2]: two b term", ": meaning"]),
        ("---\ntitle: a\n---\nb\n\n---\nc", ["---", "TITLE: A", "---", "b", "", "---", "c"]),
        ("a\n\n    b\n\n- c\n\n    d\n\n      e", ["a", "", "    B", "", "- c", "", "    d", "", "      E"]),
        ("$$\nx = y\n$$\n- ```\n  a\n  ```\nb", ["$$", "X = Y", "$$", "- ```", "  A", "  ```", "b"]),
        ("> [!note]\n> a\n\n:::tip\nb\n:::", ["> [!NOTE]", "> a", "", ":::TIP", "b", ":::"]),
        ("!!! note\n\n    a\n    b", ["!!! NOTE", "", "    a b"]),
        ("<!--\na\n\nb -->\nc", ["<!--\na\n\nb -->", "c"]),
        ("[A], [a][], [b][a], [c], `[a]`\n\n[a]: x", ["[A][A], [a][a], [b][a], [c], `[a]`", "", "[a]: x"]),
    ],
)
def test_markdown_is_read_by_its_blocks(text, expected):
    assert markdown(text) == expected


def test_what_is_read_renders_as_the_file_does():
    starts = ["", "", "", "> ", "- ", "1. ", "  ", "    ", "# ", "> - ", "```", "<div>", "<pre>", "</pre>", "\xa0"]
    ends = ["one", "Two.", "[a]", "x  ", "", "", "*y z*"]
    generator, render = random.Random(0), MarkdownIt().render
    for _ in range(500):
        lines = ["[a]: /x", "", *(generator.choice(starts) + generator.choice(ends) for _ in range(8))]
        read = [request.text for request in document_reader("a.md")(lines)]
        assert render("\n".join(read)).split() == render("\n".join(lines)).split(), lines

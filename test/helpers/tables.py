"""Writing and reading small corpora in the formats of tables."""

import html

from sockeye_like.data.tables.columns import TextColumns
from sockeye_like.data.text.parallel_text import CorpusFile
from test.helpers import runs

PAIRS = [
    ["Two dogs, one ball.", "Zwei Hunde; ein Ball."],
    ['She said "go" & left.', '"Geh", sagte sie <leise>.'],
    ["=1+1", "007"],
]


def tmx(pairs, languages=("en-US", "de-DE"), head=""):
    units = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{code}"><seg>{html.escape(text)}</seg></tuv>' for code, text in variants)
        + "</tu>\n"
        for variants in (list(zip(languages, pair, strict=True))[::-1] for pair in pairs)
    )
    return f'{head}<tmx version="1.4"><header srclang="{languages[0]}"/><body>\n{units}</body></tmx>'


def read(path, languages=("en", "de"), columns=()):
    return list(map(list, CorpusFile(str(path), "utf-8", TextColumns(languages, columns)).rows()))


def words(run, flags):
    return [*f"{runs.TINY} --max-updates 3 --source-lang en --target-lang de {flags}".split(), "-o", str(run.folder)]

"""Translates raw Multi30k as people write it: in paragraphs, in capitals, with spans and tags, and with a glossary.

Words and their translations are paired by how often they occur together in the training data.
"""

import argparse
import random
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sacrebleu
import simplemma

from benchmarks.cleaning import lines_of
from benchmarks.harness import machine, print_table
from sockeye_like import load
from sockeye_like.data.text.augmentation import word_pairs
from sockeye_like.process.lifecycle import keep_freed_memory

SPANS = ["{name}", "%s", "{{user}}", "https://example.com/a?b=1", "anna@example.org", "XK-47B", "4711"]
TAGS = [("<b>", "</b>"), ('<a href="/x?y=1">', "</a>"), ("<i>", "</i>")]
_MARKS = re.compile("|".join(map(re.escape, [*SPANS, *(tag for pair in TAGS for tag in pair), "😀"])))
_WORD = r"(?<![\w-]){}(?![\w-])"


def bleu(outputs: Sequence[str], references: Sequence[str], lowercase: bool = False) -> float:
    return float(sacrebleu.corpus_bleu(outputs, [references], lowercase=lowercase, force=True).score)


def in_fours(lines: Sequence[str]) -> list[str]:
    return [" ".join(lines[start : start + 4]) for start in range(0, len(lines), 4)]


def has(line: str, word: str) -> int:
    return len(re.findall(_WORD.format(re.escape(word)), line))


def replaced(line: str, word: str, other: str) -> str:
    return re.sub(_WORD.format(re.escape(word)), lambda _: other, line)


def nouns_of(source: str, reference: str, lexicon: dict[str, str]) -> list[str]:
    """Words that stand once in the source, and whose translation, a German noun, once in the reference."""
    words = [word for word in re.findall(r"\w+", source) if word.islower() and lexicon.get(word, "").istitle()]
    return [word for word in words if has(source, word) == 1 == has(reference, lexicon[word])]


def with_spans(
    model: Any, sources: list[str], references: list[str], outputs: list[str], lexicon: dict[str, str]
) -> list[str]:
    """In each line one noun gives way to a span and another gets a pair of tags. Every fourth line gets an emoji."""
    chance, marked, rows, tagged = random.Random(0), [], [], []
    for number, (source, reference, output) in enumerate(zip(sources, references, outputs, strict=True)):
        nouns, (opening, closing), inner = nouns_of(source, reference, lexicon), chance.choice(TAGS), ""
        chance.shuffle(nouns)
        if len(nouns) > 1 or (nouns and number % 2):
            word = nouns.pop()
            source = replaced(source, word, chance.choice(SPANS))
            reference, output = (replaced(line, lexicon[word], "") for line in (reference, output))
        if nouns:
            source, inner = replaced(source, nouns[0], opening + nouns[0] + closing), lexicon[nouns[0]]
        marked.append(source + ("" if number % 4 else " 😀"))
        rows.append((reference, output))
        tagged.append((inner, re.escape(opening) + "(.*)" + closing))
    found = model.translate(marked)
    kept = sum(
        sorted(_MARKS.findall(line)) == sorted(_MARKS.findall(output))
        for line, output in zip(marked, found, strict=True)
    )
    # Where the expected word is in the output at all, the tags must be around it.
    inside = [
        (word, re.search(pattern, output))
        for (word, pattern), output in zip(tagged, found, strict=True)
        if word and has(output, word)
    ]
    around, exactly = (
        sum(bool(match and test(match[1], word)) for word, match in inside) for test in (has, str.__eq__)
    )
    others, plain = ([row[side] for row in rows] for side in (0, 1))
    return [
        f"{bleu([_MARKS.sub('', line) for line in found], others):.2f}",
        f"{bleu(plain, others):.2f}",
        f"{kept} of {len(marked)} keep all; tags hold the word in {around} of {len(inside)}, and only it in {exactly}",
    ]


def lemmas(line: str, language: str) -> set[str]:
    return {simplemma.lemmatize(word, language).lower() for word in re.findall(r"\w+", line)}


def with_glossary(model: Any, sources: list[str], references: list[str], lexicon: dict[str, str]) -> list[str]:
    """100 lemmas at random, among those that the references always translate by one lemma.

    A term counts as used where a dictionary finds its lemma in the line, or where it is a part of a compound.
    """
    entries = {simplemma.lemmatize(word, "en"): simplemma.lemmatize(other, "de") for word, other in lexicon.items()}
    given, wanted = [lemmas(line, "en") for line in sources], [lemmas(line, "de") for line in references]
    places = {word: [line for line, words in enumerate(given) if word in words] for word in entries if len(word) > 3}
    fitting = [
        word for word, lines in places.items() if lines and all(entries[word].lower() in wanted[line] for line in lines)
    ]
    glossary = {word: entries[word] for word in random.Random(0).sample(sorted(fitting), 100)}
    outputs, found = model.translate(sources), model.translate(sources, glossary=glossary)
    needed = [(line, glossary[word].lower()) for word in glossary for line in places[word]]
    used, before = (
        sum(term in lemmas(lines[line], "de") or term in lines[line].lower() for line, term in needed)
        for lines in (found, outputs)
    )
    inflected = sum(not has(found[line].lower(), term) and term in lemmas(found[line], "de") for line, term in needed)
    return [
        f"{bleu(found, references):.2f}",
        f"{bleu(outputs, references):.2f}",
        f"{used} of {len(needed)} used, {inflected} of them inflected; {before} without it",
    ]


def slowdown(model: Any, sources: list[str], rounds: int) -> float:
    """The fastest of each, in turns."""
    seconds: list[list[float]] = [[], []]
    for is_on in (False, True) * rounds:
        start = time.process_time()
        model.translate(sources, protect=is_on, split_sentences=is_on, retry=is_on)
        seconds[is_on].append(time.process_time() - start)
    return min(seconds[True]) / min(seconds[False])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an English-German model of raw text")
    parser.add_argument("data", type=Path, help="a folder with raw train and the chosen part in .en and .de")
    parser.add_argument("--part", default="test2016")
    parser.add_argument("--rounds", type=int, default=2, help="of timing; 0 leaves it out")
    arguments = parser.parse_args()
    keep_freed_memory()
    model, converted = (
        load(arguments.model, engine=engine, source_lang="en", target_lang="de", use_cpu=True)
        for engine in ("torch", "ctranslate2")
    )
    sources, references = (lines_of(arguments.data, f"{arguments.part}.{side}") for side in ("en", "de"))
    lexicon = word_pairs(zip(lines_of(arguments.data, "train.en"), lines_of(arguments.data, "train.de"), strict=True))
    outputs, capitals = model.translate(sources), model.translate([line.upper() for line in sources])
    # Some captions have no final period. In a paragraph nobody could tell where they end.
    ended = [line if line[-1] in '.!?"' else f"{line}." for line in sources]
    singles = dict(zip(sources, outputs, strict=True))
    singles |= zip(new := [line for line in ended if line not in singles], model.translate(new), strict=True)
    paragraphs = model.translate(in_fours(ended))
    plain = model.translate(sources, protect=False, split_sentences=False, retry=False)
    # Capitals have no ß, so all lines go through them.
    folded = [[line.upper() for line in lines] for lines in (capitals, outputs, references)]
    timing = f"{slowdown(model, sources, arguments.rounds):.2f} times the CPU time" if arguments.rounds else ""
    rows = [
        [
            "clean, against no splitting, protection or second tries",
            f"{bleu(outputs, references):.2f}",
            f"{bleu(plain, references):.2f}",
            timing,
        ],
        [
            "four sentences a line",
            *(
                f"{bleu(lines, in_fours(references)):.2f}"
                for lines in (paragraphs, in_fours([singles[line] for line in ended]))
            ),
            "",
        ],
        ["capitals, lower-cased", *(f"{bleu(lines, folded[2], lowercase=True):.2f}" for lines in folded[:2]), ""],
        ["spans and tags, on the other words", *with_spans(model, sources, references, outputs, lexicon)],
        ["a glossary of 100 lemmas", *with_glossary(model, sources, references, lexicon)],
        ["the same on CTranslate2", *with_glossary(converted, sources, references, lexicon)],
    ]
    print(machine())
    print_table(["input", "BLEU", "of clean sentences", ""], rows)


if __name__ == "__main__":
    main()

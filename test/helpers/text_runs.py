"""Flags and corpora that the tests of native text models share."""

import shlex

from test.helpers.runs import write_corpus

ALL_WAYS = (
    "-sfc concat average --source-factors-num-embed 4 16 --source-factors-share-embedding false true "
    "-tfc sum concat --target-factors-num-embed 4 --weight-tying-type none --target-factors-weight 1 0.5"
)


def words_without_shape(run, flags):
    """The words of `run`, without the flags for the model's shape, which a parent brings."""
    return [
        *run.words()[4 if "-s " in flags else 0 : 10],
        *shlex.split(f"-b 8 --batch-type sentence --decode-and-evaluate 0 --checkpoint-interval 5 {flags}"),
    ]


def write_factored(folder, pairs):
    """The target is the source in the case that its first factor asks for, and its factors tell that and the vowels."""
    write_corpus(folder, pairs)
    for name in ("train", "val"):
        lines = [line.split() for line in (folder / f"{name}.src").read_text().splitlines()]
        cases = [
            ["up" if (number + place) % 3 else "low" for place in range(len(line))] for number, line in enumerate(lines)
        ]
        cased = [
            [word.upper() if case == "up" else word for word, case in zip(*pair, strict=True)]
            for pair in zip(lines, cases, strict=True)
        ]
        vowels = [["v" if word in "ae" else "c" for word in line] for line in lines]
        for suffix, rows in (
            ("sf1", cases),
            ("sf2", [line[::-1] for line in lines]),
            ("trg", cased),
            ("tf1", cases),
            ("tf2", vowels),
        ):
            (folder / f"{name}.{suffix}").write_text("".join(" ".join(row) + "\n" for row in rows))
    return folder


def factor_flags(corpus, name, head="-"):
    return " ".join(f"{head}{side}f {corpus}/{name}.{side}f1 {corpus}/{name}.{side}f2" for side in "st")


def flags_for(corpus):
    return f"{factor_flags(corpus, 'train')} {factor_flags(corpus, 'val', '-v')}"

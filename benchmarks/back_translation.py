"""Tagged back-translation where pairs are few: the rest of the corpus serves as German text without its English.

All three models have the same number of updates.
"""

import argparse
from pathlib import Path

from benchmarks.harness import corpus_file, machine, print_table, run_python, train_preset
from benchmarks.quality import bleu
from sockeye_like.storage.lines import read_lines

PAIRS, MONOLINGUAL, UPDATES = 4000, 8000, 450


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train, val and test2016 in .en and .de, split by BPE")
    parser.add_argument("output", type=Path, help="a folder for the models")
    arguments, rows = parser.parse_args(), []
    data, folder = arguments.data, arguments.output
    folder.mkdir(parents=True, exist_ok=True)
    for language in ("en", "de"):
        lines = [f"{line}\n" for line in read_lines(str(corpus_file(data, f"train.{language}")), "utf-8")]
        (folder / f"train.{language}").write_text("".join(lines[:PAIRS]))
    (folder / "mono.de").write_text("".join(lines[PAIRS : PAIRS + MONOLINGUAL]))

    def train(name: str, sources: list[str], targets: list[str]) -> None:
        flags = ["-s", *(folder / one for one in sources), "-t", *(folder / one for one in targets)]
        flags += [
            "-vs",
            corpus_file(data, f"val.{sources[0][-2:]}"),
            "-vt",
            corpus_file(data, f"val.{targets[0][-2:]}"),
        ]
        flags += ["--max-updates", UPDATES, "--max-num-epochs", 1000, "--checkpoint-interval", UPDATES]
        train_preset("translation/small-quick", flags, folder / name)

    def translate(name: str, source: Path, *flags: object) -> Path:
        output = folder / f"{name}.out"
        run_python(["-m", "sockeye_like.translate", "-m", folder / name, "-i", source, "-o", output, *flags])
        return output

    train("reverse", ["train.de"], ["train.en"])
    back = translate("reverse", folder / "mono.de", "--sample", 10, "--beam-size", 1, "--batch-size", 64, "--seed", 1)
    (folder / "marked.en").write_text("".join(f"BT {line}" for line in back.read_text().splitlines(keepends=True)))
    train("pairs", ["train.en"], ["train.de"])
    train("back-translated", ["train.en", "marked.en"], ["train.de", "mono.de"])
    for name in ("pairs", "back-translated"):
        output = translate(name, corpus_file(data, "test2016.en"), "--batch-size", 32)
        rows.append([name, f"{bleu(output, corpus_file(data, 'test2016.de')):.2f}"])
    print(machine())
    print_table(["training data", "test2016 BLEU"], rows)


if __name__ == "__main__":
    main()

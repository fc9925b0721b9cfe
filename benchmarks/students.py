"""A student of `translation/small-best` beside the same shape trained alone, and vocabulary selection for the teacher.

Models that the output folder already holds are resumed, or taken as they are.
"""

import argparse
import statistics
from pathlib import Path

from benchmarks.decoding import TOP_K, ours
from benchmarks.harness import corpus_file, machine, print_table, run_python, train_preset
from benchmarks.quality import joined_bleu
from benchmarks.workloads import text_flags
from sockeye_like.storage.lines import read_lines

#: The student's corpus is twice as large, so it has half as many epochs and as many updates.
EPOCHS, TEACHER_SHARE = 14, 0.8
RUNS = ("alone", "student", "selecting")


def train(name: str, data: Path, folder: Path) -> None:
    text, teacher = text_flags(data), folder / "teacher"
    if name == "alone":
        train_preset("translation/fast-decoding", [*text, "--max-num-epochs", EPOCHS], folder / name)
    elif name == "student":
        source, distilled = corpus_file(data, "train.en"), folder / "distilled.de"
        if not distilled.exists():
            flags = ["-m", teacher, "-i", source, "-o", folder / "unfinished", "--batch-size", 32]
            run_python(["-m", "sockeye_like.translate", *flags])
            (folder / "unfinished").rename(distilled)
        flags = ["-s", source, "-t", distilled, "--teacher-model", teacher, "--teacher-share", TEACHER_SHARE]
        train_preset("translation/fast-decoding", [*text, *flags, "--max-num-epochs", EPOCHS // 2], folder / name)
    else:
        flags = ["--finetune", teacher, "--neural-vocab-selection", "logit_max", "--neural-vocab-selection-block-loss"]
        flags += ["--fixed-param-names", "*coder.*", "*embedding.*", "output.*", "--optimizer", "adam"]
        flags += ["--initial-learning-rate", 0.01, "--learning-rate-warmup", 20, "--max-num-epochs", 1]
        flags += ["--decode-and-evaluate", 0, "--optimized-metric", "perplexity", "--keep-last-params", 1]
        train_preset("translation/small-quick", [*text, *flags], folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train, val and test2016 in .en and .de, split by BPE")
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--part", default="test2016", help="what to translate: test2016, or val to choose settings")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    data, folder = arguments.data, arguments.output
    if not (folder / "teacher" / "params.best").exists():
        train_preset("translation/small-best", text_flags(data), folder / "teacher")
    for name in RUNS:
        train(name, data, folder)
    words = ["-m", folder / "teacher", *text_flags(data)[:4], "-k", TOP_K, "-o", folder / "lexicon"]
    run_python(["-m", "sockeye_like.lexicon", "create", *words])
    source, shortlist = folder / "source", ["--restrict-lexicon", folder / "lexicon"]
    source.write_text(
        "".join(f"{line}\n" for line in read_lines(str(corpus_file(data, f"{arguments.part}.en")), "utf-8"))
    )
    references = list(read_lines(str(corpus_file(data, f"{arguments.part}.de")), "utf-8"))
    decoders = {
        "teacher": ["teacher"],
        "teacher with a shortlist": ["teacher", *shortlist],
        "teacher with vocabulary selection": ["selecting"],
        "alone": ["alone"],
        "student": ["student"],
        "student with a shortlist": ["student", *shortlist],
        "student with a shortlist, in CTranslate2": ["student", *shortlist, "--engine", "ctranslate2"],
    }
    rounds = [
        {name: ours(folder / model, source, 32, *flags) for name, (model, *flags) in decoders.items()}
        for _ in range(arguments.rounds)
    ]
    seconds = {name: statistics.fmean(turns[name][0] for turns in rounds) for name in decoders}
    rows = [
        [
            name,
            f"{len(lines) / seconds[name]:.0f}",
            f"{seconds['teacher'] / seconds[name]:.2f}",
            f"{joined_bleu(lines, references):.2f}",
        ]
        for name, (_, lines) in rounds[0].items()
    ]
    print(machine())
    print_table(["decoder", "sentences a second", "to the teacher", f"{arguments.part} BLEU"], rows)


if __name__ == "__main__":
    main()

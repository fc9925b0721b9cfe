"""Whisper on several languages in one run, beside a run for each, and English speech to German text.

The speech is synthetic: espeak-ng, which must be installed, reads Multi30k. Each part has voices of its own.
Runs that the output folder already holds are resumed, or taken as they are. The models come from the Hugging Face Hub.
"""

import argparse
import csv
import random
import subprocess
from pathlib import Path

from benchmarks.cleaning import lines_of
from benchmarks.harness import machine, print_table, train_preset
from benchmarks.recipes import scores
from benchmarks.speech import word_error_rate
from sockeye_like import load

WHISPER, T5, LANGUAGES = "openai/whisper-tiny", "google-t5/t5-small", ("en", "de", "fr")
VOICES = {"train": "m1 m2 m3 m4 m5 f1 f2 f3", "val": "m6 f4", "test2016": "m7 f5"}


def spoken(arguments: argparse.Namespace, part: str, language: str) -> Path:
    """A manifest, which also has the German text. In training, each language has other lines."""
    folder, count = arguments.output / "speech", arguments.lines if part == "train" else arguments.test_lines
    if (manifest := folder / f"{part}.{language}.{count}.csv").exists():
        return manifest
    folder.mkdir(parents=True, exist_ok=True)
    pairs = list(zip(*(lines_of(arguments.data, f"{part}.{code}") for code in (language, "de")), strict=True))
    chance, rows = random.Random(0), [("audio", "text", "translation")]
    for number, pair in enumerate((pairs[LANGUAGES.index(language) :: 3] if part == "train" else pairs)[:count]):
        voice, name = f"{language}+{chance.choice(VOICES[part].split())}", f"{part}.{language}.{number}.wav"
        manner = ["-v", voice, "-s", str(chance.randint(150, 200)), "-p", str(chance.randint(35, 65))]
        subprocess.run(["espeak-ng", *manner, "--stdin", "-w", folder / name], input=pair[0].encode(), check=True)
        rows.append((name, *pair))
    with manifest.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return manifest


def tuned(arguments: argparse.Namespace, name: str, languages: tuple[str, ...], *more: str) -> tuple[Path, str]:
    """The model, and its minutes."""
    training, validation = ([spoken(arguments, part, code) for code in languages] for part in ("train", "val"))
    flags = ["--finetune", WHISPER, "--manifest", *training, "--validation-manifest", *validation, *more]
    flags += ["--source-lang", *languages, "--max-num-epochs", arguments.epochs]
    return arguments.output / name, f"{train_preset('speech/finetune', flags, arguments.output / name):.1f}"


def references(arguments: argparse.Namespace, language: str) -> list[str]:
    return lines_of(arguments.data, f"{arguments.part}.{language}")[: arguments.test_lines]


def languages(arguments: argparse.Namespace) -> None:
    """The untouched model is told the language, and the one of all three detects it."""
    (joint, minutes), rows = tuned(arguments, "joint", LANGUAGES), []
    for code in LANGUAGES:
        manifest, (alone, own_minutes) = spoken(arguments, arguments.part, code), tuned(arguments, code, (code,))
        models = load(WHISPER, source_lang=code, use_cpu=True), load(alone, use_cpu=True), load(joint, use_cpu=True)
        found = [model.transcriptions(manifest, beam_size=1) for model in models]
        rates = (word_error_rate([each.text for each in lines], references(arguments, code)) for lines in found)
        detected = sum(each.language == code for each in found[-1])
        rows.append([code, *(f"{rate:.1f}" for rate in rates), f"{detected} of {len(found[-1])}", own_minutes])
    print_table(["WER", "untouched", "a run of its own", f"one run, {minutes} minutes", "detected", "minutes"], rows)


def translation(arguments: argparse.Namespace) -> None:
    manifest, german = spoken(arguments, arguments.part, "en"), references(arguments, "de")
    direct, minutes = tuned(arguments, "en-de", ("en",), "--target-lang", "de", "--optimized-metric", "chrf")
    transcriber, its_minutes = tuned(arguments, "en", ("en",))
    english = load(transcriber, use_cpu=True).transcribe(manifest)
    cascade = load(T5, source_lang="en", target_lang="de", use_cpu=True).translate(english)
    rows = [
        ["Whisper, tuned to translate", minutes, *scores(load(direct, use_cpu=True).transcribe(manifest), german)],
        ["Whisper, tuned to transcribe, and untouched t5-small", its_minutes, *scores(cascade, german)],
    ]
    print_table(["English speech to German text", "minutes", "chrF", "BLEU"], rows)


def main() -> None:
    runs = {run.__name__: run for run in (languages, translation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with raw train, val and test2016 in .en, .de and .fr")
    parser.add_argument("output", type=Path, help="a folder for the speech and the models")
    parser.add_argument("--runs", choices=runs, nargs="+", default=list(runs))
    parser.add_argument("--lines", type=int, default=600, help="to train on, of each language")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--part", choices=["val", "test2016"], default="test2016")
    parser.add_argument("--test-lines", type=int, default=100)
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.runs:
        runs[name](arguments)


if __name__ == "__main__":
    main()

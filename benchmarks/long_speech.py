"""Tunes whisper-tiny on a few recordings and on all, and scores it on single recordings and on the same ones joined.

Runs that the output folder already holds are resumed, or taken as they are. The model comes from the Hugging Face Hub.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import transformers

from benchmarks.harness import machine, print_table, run_python, train_preset
from benchmarks.pretrained_speech import WHISPER
from benchmarks.speech import recordings_of, word_error_rate
from sockeye_like import load
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions

FEW, JOINED_SECONDS, PAUSE_SECONDS, BEAMS = 72, 300, 0.3, (1, 5)


def tuned(name: str, data: Path, output: Path) -> Path:
    manifest = data / "train.tsv"
    if name == "few":
        recordings = Manifest.read([str(manifest)], RecordingOptions()).recordings[:FEW]
        rows = [f"{Path(recording.path).resolve()}\t{recording.text}\n" for recording in recordings]
        (manifest := output / "few.tsv").write_text("".join(["audio\ttext\n", *rows]))
    flags = ["--finetune", WHISPER, "--source-lang", "en", "--manifest", manifest]
    train_preset("speech/finetune", [*flags, "--validation-manifest", data / "val.tsv"], output / name)
    return output / name


def error_rates(model: Path, manifest: Path) -> Iterator[tuple[str, float]]:
    sounds, rate, texts = recordings_of(manifest)
    spaced = [np.pad(sound, (0, round(PAUSE_SECONDS * rate))) for sound in sounds]
    count = sum(end <= JOINED_SECONDS * rate for end in itertools.accumulate(map(len, spaced)))
    joined, reference = np.concatenate(spaced[:count]), " ".join(texts[:count])
    print(f"{model}: {count} recordings, {len(reference.split())} words, {len(joined) / rate:.0f} seconds")

    def scored(title: str, text: str) -> tuple[str, float]:
        """All as one line, so that single and joined recordings are counted alike. The text is kept for reading."""
        model.with_name(f"{model.name}, {manifest.stem}, {title}.txt").write_text(f"{text}\n")
        print(f"{title}: {(errors := word_error_rate([text], [reference])):.1f}", flush=True)
        return title, errors

    ours = load(model, use_cpu=True)
    yield scored("single, beam 1", " ".join(ours.transcribe(sounds[:count], sample_rate=rate, beam_size=1)))
    for beam in BEAMS:
        yield scored(f"joined, beam {beam}", ours.transcribe([joined], sample_rate=rate, beam_size=beam)[0])
    if not (exported := model.with_name(f"{model.name}-transformers")).exists():
        run_python(["-m", "sockeye_like.export", "-m", model, "-o", exported, "--format", "transformers"])
    pipeline = transformers.pipeline("automatic-speech-recognition", str(exported), device="cpu")
    for beam in BEAMS:
        # With time stamps, it takes one window after another, each from where the last segment ended.
        found = pipeline(
            {"raw": joined, "sampling_rate": rate}, return_timestamps=True, generate_kwargs={"num_beams": beam}
        )
        yield scored(f"joined in transformers, beam {beam}", found["text"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.tsv, val.tsv and test.tsv")
    parser.add_argument("output", type=Path, help="a folder for the models and their transcripts")
    parser.add_argument("--runs", choices=["few", "all"], nargs="+", default=["few", "all"])
    parser.add_argument("--part", choices=["val", "test"], default="test", help="choose settings on val")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(machine(), "transformers", transformers.__version__)
    manifest = arguments.data / f"{arguments.part}.tsv"
    rates = {
        name: dict(error_rates(tuned(name, arguments.data, arguments.output), manifest)) for name in arguments.runs
    }
    rows = [[title, *(f"{run[title]:.1f}" for run in rates.values())] for title in rates[arguments.runs[0]]]
    print_table(["WER", *(f"tuned on {name}" for name in rates)], rows)


if __name__ == "__main__":
    main()

"""Fine-tunes whisper-tiny and wav2vec2-base-960h on AN4, and scores them here and, after export, in transformers.

Runs that the output folder already holds are resumed, or taken as they are. The models come from the Hugging Face Hub.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import soundfile
import transformers

from benchmarks.harness import AS_THE_COMMAND, machine, print_table, run_python, train_preset
from benchmarks.speech import recordings_of, word_error_rate
from sockeye_like import load
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from sockeye_like.train import train

WHISPER = "openai/whisper-tiny"
#: The model, and the flags beside the preset
RUNS = {
    "whisper": (WHISPER, "--source-lang en"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "--max-num-epochs 1 --batch-frames 1500 --speed-perturbation 0"),
}
THEIR_UPDATES, THEIR_BATCH_SIZE = 4, 8


def manifests(data: Path) -> list[str]:
    return ["--manifest", f"{data}/train.tsv", "--validation-manifest", f"{data}/val.tsv"]


def quality(name: str, data: Path, output: Path) -> list[str]:
    (model, flags), folder, exported = RUNS[name], output / name, output / f"{name}-transformers"
    minutes = train_preset("speech/finetune", ["--finetune", model, *manifests(data), *flags.split()], folder)
    if not exported.exists():
        run_python(["-m", "sockeye_like.export", "-m", folder, "-o", exported, "--format", "transformers"])
    sounds, rate, texts = recordings_of(data / "test.tsv")
    ours = load(folder, use_cpu=True).transcribe(sounds, sample_rate=rate, beam_size=1)
    pipeline = transformers.pipeline("automatic-speech-recognition", str(exported), device="cpu")
    greedy = {"generate_kwargs": {"num_beams": 1}} if model == WHISPER else {}
    theirs = [pipeline({"raw": sound, "sampling_rate": rate}, **greedy)["text"] for sound in sounds]
    return [model, f"{minutes:.1f}", *(f"{word_error_rate(hypotheses, texts):.1f}" for hypotheses in (ours, theirs))]


def our_speed(data: Path, folder: Path) -> float:
    """Recordings a second, over an epoch. The first update is not timed, here or below."""
    flags = "--max-num-epochs 1 --log-interval 1 --decode-and-evaluate 0 --optimized-metric perplexity --use-cpu"
    ends: list[float] = []
    train(
        ["--config", "speech/finetune", "--finetune", WHISPER, *manifests(data), "-o", str(folder), *flags.split()],
        update_callbacks=[lambda _: ends.append(time.perf_counter())],
    )
    batch_size = len(Manifest.read([f"{data}/train.tsv"], RecordingOptions()).recordings) / len(ends)
    return batch_size * (len(ends) - 1) / (ends[-1] - ends[0])


def their_speed(data: Path, folder: Path) -> float:
    """With its features made beforehand, and in bfloat16 where that is faster."""
    processor = transformers.AutoProcessor.from_pretrained(WHISPER, language="en", task="transcribe")
    examples, ends = [], list[float]()
    for recording in Manifest.read([f"{data}/train.tsv"], RecordingOptions()).recordings[
        : THEIR_UPDATES * THEIR_BATCH_SIZE
    ]:
        samples, rate = soundfile.read(recording.path, dtype="float32")
        features = processor.feature_extractor(samples, sampling_rate=rate).input_features[0]
        examples.append({"input_features": features, "labels": processor.tokenizer(f" {recording.text}").input_ids[1:]})

    def collated(rows: list[dict[str, Any]]) -> Any:
        longest = max(len(row["labels"]) for row in rows)
        padded = [row | {"labels": row["labels"] + [-100] * (longest - len(row["labels"]))} for row in rows]
        return transformers.default_data_collator(padded)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    arguments = transformers.Seq2SeqTrainingArguments(
        str(folder), per_device_train_batch_size=THEIR_BATCH_SIZE, max_steps=THEIR_UPDATES, use_cpu=True,
        bf16="avx512_bf16" in Path("/proc/cpuinfo").read_text(), save_strategy="no",
    )  # fmt: skip
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    transformers.Seq2SeqTrainer(model, arguments, collated, examples, callbacks=[Clock()]).train()
    return THEIR_BATCH_SIZE * (len(ends) - 1) / (ends[-1] - ends[0])


SPEEDS = {"sockeye_like": our_speed, "Seq2SeqTrainer": their_speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.tsv, val.tsv and test.tsv")
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--runs", choices=[*RUNS, "speed"], nargs="+", default=[*RUNS, "speed"])
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contestant:
        with tempfile.TemporaryDirectory() as folder:
            print("\n", SPEEDS[arguments.contestant](arguments.data, Path(folder, "model")))
        return
    print(machine(), "transformers", transformers.__version__)
    if rows := [quality(name, arguments.data, arguments.output) for name in arguments.runs if name in RUNS]:
        print_table(["model", "minutes", "test WER", "after export, in transformers"], rows)
    if "speed" in arguments.runs:
        command = ["-m", "benchmarks.pretrained_speech", arguments.data, arguments.output, "--contestant"]
        rows = []
        for name in SPEEDS:
            done = run_python([*command, name], AS_THE_COMMAND if name == "sockeye_like" else None)
            rows.append([name, f"{float(done.output.split()[-1]):.2f}", f"{done.peak_megabytes:,.0f}"])
        print_table(["training whisper-tiny", "recordings a second", "peak memory, MB"], rows)


if __name__ == "__main__":
    main()

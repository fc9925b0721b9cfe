"""Times t5-small on raw Multi30k: training beside Seq2SeqTrainer, and decoding beside generate.

Every contestant makes as many updates on the whole corpus, in bfloat16 with the model's own dropout, and with as many
target tokens in a batch on average. The first updates are not timed.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sacrebleu
import torch
import transformers

from benchmarks.harness import corpus_file, machine, print_table, run_python
from benchmarks.pretrained import LANGUAGES, T5
from sockeye_like import load
from sockeye_like.process.lifecycle import keep_freed_memory
from sockeye_like.storage.lines import read_lines
from sockeye_like.train import train

PREFIX = "translate English to German: "
BATCH_TOKENS, UPDATES, UNTIMED_UPDATES = 1024, 24, 2
Pairs = list[tuple[str, str]]


def our_training(pairs: Pairs, folder: Path) -> float:
    """Target tokens a second."""
    keep_freed_memory()
    for side, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        (folder / side).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        (folder / f"val.{side}").write_text(f"{lines[0]}\n", "utf-8")
    text = ["-s", folder / "en", "-t", folder / "de", "-vs", folder / "val.en", "-vt", folder / "val.de"]
    flags = f"--batch-size {BATCH_TOKENS} --max-updates {UPDATES} --log-interval 1 --decode-and-evaluate 0 --use-cpu"
    words = ["--config", "translation/finetune", "--finetune", T5, *LANGUAGES, *text, "-o", folder / "model"]
    marks: list[tuple[float, float]] = []
    train(
        [*map(str, words), *flags.split()],
        update_callbacks=[lambda event: marks.append((time.perf_counter(), event.metrics["tokens-per-second"]))],
    )
    timed = marks[UNTIMED_UPDATES - 1 :]
    tokens = sum(rate * (end - start) for (start, _), (end, rate) in itertools.pairwise(timed))
    return tokens / (timed[-1][0] - timed[0][0])


def their_training(pairs: Pairs, folder: Path, **settings: Any) -> float:
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )
    examples = [dict(tokenizer(PREFIX + source, text_target=target)) for source, target in pairs]
    size = round(BATCH_TOKENS * len(examples) / sum(len(one["labels"]) for one in examples))
    counts, ends = list[int](), list[float]()
    model.register_forward_pre_hook(
        lambda _, __, given: counts.append(int((given["labels"] >= 0).sum())), with_kwargs=True
    )

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    arguments = transformers.Seq2SeqTrainingArguments(
        str(folder), per_device_train_batch_size=size, max_steps=UPDATES, bf16=True, use_cpu=True, save_strategy="no",
        **settings,
    )  # fmt: skip
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    transformers.Seq2SeqTrainer(model, arguments, collator, examples, callbacks=[Clock()]).train()
    return sum(counts[UNTIMED_UPDATES:]) / (ends[-1] - ends[UNTIMED_UPDATES - 1])


def our_decoding(engine: str) -> Callable[[list[str]], list[str]]:
    keep_freed_memory()
    model = load(T5, source_lang="en", target_lang="de", engine=engine, use_cpu=True)
    return lambda lines: model.translate(lines, beam_size=5, batch_size=32)


def their_decoding() -> Callable[[list[str]], list[str]]:
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(T5),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(T5),
    )

    def translate(lines: list[str]) -> list[str]:
        """In batches of similar length, as ours."""
        order, found = sorted(lines, key=lambda line: len(tokenizer(line).input_ids)), {}
        for batch in (order[start : start + 32] for start in range(0, len(order), 32)):
            inputs = tokenizer([PREFIX + line for line in batch], padding=True, return_tensors="pt")
            with torch.inference_mode():
                ids = model.generate(**inputs, num_beams=5, early_stopping=True, max_new_tokens=200)
            found.update(zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
        return [found[line] for line in lines]

    return translate


TRAINING: dict[str, Callable[[Pairs, Path], float]] = {
    "ours": our_training,
    "Seq2SeqTrainer, defaults": their_training,
    "Seq2SeqTrainer, batches grouped by length": lambda pairs, folder: their_training(
        pairs, folder, train_sampling_strategy="group_by_length", optim="adamw_torch_fused"
    ),
}
DECODING: dict[str, Callable[[], Callable[[list[str]], list[str]]]] = {
    "ours, torch": lambda: our_decoding("torch"),
    "ours, --engine ctranslate2": lambda: our_decoding("ctranslate2"),
    "generate": their_decoding,
}


def run_contestant(name: str, data: Path, count: int) -> list[float]:
    part = "train" if name in TRAINING else "val"
    sides = (read_lines(str(corpus_file(data, f"{part}.{side}")), "utf-8") for side in ("en", "de"))
    pairs = list(itertools.islice(zip(*sides, strict=True), count))
    if name in TRAINING:
        with tempfile.TemporaryDirectory() as folder:
            return [TRAINING[name](pairs, Path(folder))]
    translate, (sources, references) = DECODING[name](), map(list, zip(*pairs, strict=True))
    translate(sources[:2])
    start = time.perf_counter()
    outputs = translate(sources)
    return [count / (time.perf_counter() - start), sacrebleu.corpus_bleu(outputs, [references]).score]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with raw train and val in .en and .de")
    parser.add_argument("--pairs", type=int, default=29_000, help="to draw batches from; 0 leaves training out")
    parser.add_argument("--lines", type=int, default=256, help="to translate; 0 leaves decoding out")
    parser.add_argument("--rounds", type=int, default=2, help="the contestants take turns, and the mean is shown")
    parser.add_argument("--contestant", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if name := arguments.contestant:
        print("\n", json.dumps(run_contestant(name, arguments.data, arguments.pairs)))
        return
    print(machine(), "transformers", transformers.__version__)
    for names, count, titles in (
        (TRAINING, arguments.pairs, ["training", "target tokens a second"]),
        (DECODING, arguments.lines, ["decoding", "sentences a second", "BLEU"]),
    ):
        rounds: dict[str, list[list[float]]] = {}
        for name in [*names] * arguments.rounds if count else ():
            done = run_python(
                ["-m", "benchmarks.pretrained_speed", arguments.data, "--contestant", name, "--pairs", count]
            )
            figures = json.loads(done.output.strip().rpartition("\n")[2])
            rounds.setdefault(name, []).append([*figures, done.peak_megabytes])
            print(name, *(f"{figure:.1f}" for figure in rounds[name][-1]), flush=True)
        rows = [
            [name, *(f"{statistics.fmean(one):,.1f}" for one in zip(*own, strict=True))] for name, own in rounds.items()
        ]
        if rows:
            print_table([*titles, "peak memory, MB"], rows)


if __name__ == "__main__":
    main()

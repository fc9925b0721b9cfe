"""Translating English number words into German.

There is something real to learn: German says "one and twenty", and "eins" becomes "ein" before a larger unit.
"""

import random
import shlex
import sys
from pathlib import Path
from typing import Any

from sockeye_like.api.load import load
from sockeye_like.api.train import TrainConfig, train
from sockeye_like.demos.options import writing_corpus
from sockeye_like.metrics.table import corpus_metric

_ENGLISH = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_ENGLISH_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_GERMAN = (
    "null ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn sechzehn "
    "siebzehn achtzehn neunzehn"
).split()
_GERMAN_TENS = "zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig".split()
_SHOWN = 6


def show(folder: Path, updates: int) -> None:
    numbers = distinct_numbers(10_000)
    unseen, validation, training = numbers[:200], numbers[200:300], numbers[300:]
    source, target = write_corpus(folder / "numbers.train", training)
    validation_source, validation_target = write_corpus(folder / "numbers.val", validation)
    model = folder / "numbers.model"
    train(
        TrainConfig(
            source=(source,),
            target=(target,),
            validation_source=validation_source,
            validation_target=validation_target,
            output=str(model),
            overwrite_output=True,
            **text_settings(updates),
        )
    )
    _show_translations(unseen, model)


def text_settings(updates: int) -> dict[str, Any]:
    return {
        "num_layers": 2,
        "transformer_model_size": 64,
        "transformer_attention_heads": 4,
        "transformer_feed_forward_num_hidden": 128,
        "transformer_dropout_attention": 0,
        "transformer_dropout_act": 0,
        "transformer_dropout_prepost": 0,
        "batch_size": 400,
        "initial_learning_rate": 0.005,
        "optimizer_betas": (0.9, 0.98),
        "learning_rate_scheduler_type": "linear-decay",
        "learning_rate_warmup": 100,
        "gradient_clipping_type": "norm",
        "max_updates": updates,
        "checkpoint_interval": max(1, updates // 5),
    }


def write_corpus(stem: Path, numbers: list[int]) -> tuple[str, str]:
    paths = f"{stem}.en", f"{stem}.de"
    with writing_corpus(stem.parent) as staging:
        for path, spell in zip(paths, (english, german), strict=True):
            (staging / Path(path).name).write_text("".join(f"{spell(number)}\n" for number in numbers), "utf-8")
    return paths


def english(number: int) -> str:
    for unit, name in ((1000, "thousand"), (100, "hundred")):
        if number >= unit:
            count, rest = divmod(number, unit)
            link = "" if not rest else " and " if rest < 100 else " "
            return f"{english(count)} {name}{link}{english(rest) if rest else ''}"
    if number < 20:
        return _ENGLISH[number]
    tens, ones = divmod(number, 10)
    return _ENGLISH_TENS[tens - 2] + (f" {_ENGLISH[ones]}" if ones else "")


def german(number: int) -> str:
    """The number with spaces between its parts, which German itself writes as one word."""
    return _german_parts(number) + ("s" if number % 100 == 1 else "")


def distinct_numbers(count: int) -> list[int]:
    """Always the same numbers, in random order, with short ones far commoner than their share of a million."""
    generator = random.Random(0)
    numbers: set[int] = set()
    while len(numbers) < count:
        numbers.add(generator.randrange(10 ** generator.randint(2, 6)))
    return generator.sample(sorted(numbers), count)


def _german_parts(number: int) -> str:
    for unit, name in ((1000, "tausend"), (100, "hundert")):
        if number >= unit:
            count, rest = divmod(number, unit)
            return f"{_german_parts(count)} {name}" + (f" {_german_parts(rest)}" if rest else "")
    if number < 20:
        return _GERMAN[number]
    tens, ones = divmod(number, 10)
    return (f"{_GERMAN[ones]} und " if ones else "") + _GERMAN_TENS[tens - 2]


def _show_translations(numbers: list[int], model: Path) -> None:
    outputs = load(model).translate(map(english, numbers))
    references = [german(number) for number in numbers]
    print("\nNumbers that the model has never seen:\n")
    for number, output, reference in list(zip(numbers, outputs, references, strict=True))[:_SHOWN]:
        correction = "" if output == reference else f"  (should be: {reference})"
        print(f"  {number:>7,}  {english(number)}\n{'->':>9}  {output}{correction}")
    right = sum(output == reference for output, reference in zip(outputs, references, strict=True))
    bleu = corpus_metric("bleu", "none")(outputs, references)
    print(f"\nScore: {right} of {len(numbers)} exactly right, BLEU {bleu:.1f}\nPlot:  {model / 'training.png'}")
    command = shlex.join([sys.executable, "-m", "sockeye_like.translate", "-q", "-m", str(model)])
    print(f"Try:   echo 'four hundred and twenty one' | {command}")

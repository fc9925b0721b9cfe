"""A language model of English number words, which learns to tell them from the same words in a wrong order."""

from pathlib import Path

from sockeye_like.api.load import load
from sockeye_like.api.train import TrainConfig, train
from sockeye_like.demos.translation import distinct_numbers, english, text_settings, write_corpus

_SHOWN = 6


def show(folder: Path, updates: int) -> None:
    numbers, model = distinct_numbers(10_000), folder / "numbers.lm"
    training, _ = write_corpus(folder / "numbers.train", numbers[300:])
    validation, _ = write_corpus(folder / "numbers.val", numbers[200:300])
    data = {"target": training, "validation_target": validation}
    train(TrainConfig(task="lm", output=str(model), overwrite_output=True, **data, **text_settings(updates)))
    unseen = [english(number) for number in numbers[:200] if number > 100 and number % 10]
    backwards = [" ".join(reversed(line.split())) for line in unseen]
    score = load(model).score
    costs = list(zip(score(unseen), score(backwards), strict=True))
    print("\nThe cost of numbers that the model has never seen, and of their words in reverse:\n")
    for line, (cost, reversed_cost) in list(zip(unseen, costs, strict=True))[:_SHOWN]:
        print(f"  {cost:5.2f}  {reversed_cost:5.2f}  {line}")
    right = sum(cost < reversed_cost for cost, reversed_cost in costs)
    print(f"\nScore: {right} of {len(unseen)} are likelier in the right order\nPlot:  {model / 'training.png'}")

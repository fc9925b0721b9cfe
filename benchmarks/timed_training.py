"""Runs one trainer's own command, and reports the real target tokens of each update to `benchmarks.turns`.

Usage: ``python -m benchmarks.timed_training ours|sockeye|eole WORD...``
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml


def report_calls(owner: type, method: str, tokens_of: Callable[..., float]) -> None:
    """`tokens_of` is given the result and the arguments of each call."""
    from benchmarks.turns import Player

    player, original = Player(), getattr(owner, method)

    def reporting(self: Any, *arguments: Any, **named: Any) -> Any:
        result = original(self, *arguments, **named)
        player.updated(tokens_of(result, *arguments, *named.values()))
        return result

    setattr(owner, method, reporting)


def run_ours() -> None:
    from sockeye_like import train

    train.use_huge_pages()
    from sockeye_like.training.run_state import RunState

    report_calls(RunState, "advance", lambda update: update.meter.count)
    train.main()


def run_sockeye() -> None:
    from sockeye import train, training

    report_calls(training.EarlyStoppingTrainer, "_step", lambda _, batch: batch.labels["target_label"].count_nonzero())
    train.main()


def run_eole() -> None:
    """What its command calls. The command itself imports every tool of Eole's, web servers included."""
    from eole import train_single
    from eole.config.run import TrainConfig
    from eole.trainer import Trainer

    # With normalization by tokens, it counts a batch's target words without their end symbols.
    report_calls(Trainer, "_train_step", lambda _, batches, words, *rest: words + len(batches[0]["tgt"]))
    config = TrainConfig(**yaml.safe_load(Path(sys.argv[1]).read_text()))
    config._validate_vocab_config()
    train_single.main(config, device_id=0 if config.training.gpu_ranks else -1)


if __name__ == "__main__":
    {"ours": run_ours, "sockeye": run_sockeye, "eole": run_eole}[sys.argv.pop(1)]()

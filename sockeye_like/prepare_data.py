"""The prepare_data command."""

import logging
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.prepare_data import PrepareConfig
from sockeye_like.config.reading import input_paths, read_config
from sockeye_like.errors import RunFailed
from sockeye_like.process import run_command

logger = logging.getLogger("sockeye_like.prepare_data")


def _prepare(words: list[str]) -> None:
    config = read_config(PrepareConfig, "prepare_data", words)
    from sockeye_like import locks
    from sockeye_like.data.prepared_folder import check_destination
    from sockeye_like.logs import Logs

    folder = Path(config.output)
    check_destination(folder, input_paths(config))
    in_use = f"{folder} is in use: it is being prepared or trained on. Wait, or choose another --output."
    with Logs(config) as logs, locks.writing(folder, in_use):
        logs.write_to(folder / "log")
        try:
            summary, warnings = (_speech if config.task == "speech" else _text)(config, folder)
        except OSError as error:
            raise RunFailed(f"Could not write to {folder}: {error.strerror}. Mend that and run again.") from error
        for line in summary:
            logger.info("%s", line)
        for line in warnings:
            logger.warning("%s", line)
        logger.info("Train on it with --prepared-data %s", folder)


def _text(config: PrepareConfig, folder: Path) -> tuple[list[str], list[str]]:
    from sockeye_like.data.parallel_text import training_texts
    from sockeye_like.data.preparing import prepare_corpus

    texts = training_texts(config)
    logger.info("Reading %s.", ", ".join(text.name for text in texts))
    statistics = prepare_corpus(
        texts, config, folder, seed=config.seed, processes=config.max_processes, show_progress=not config.quiet
    ).statistics
    return statistics.summary("Training data"), statistics.warnings("Training data")


def _speech(config: PrepareConfig, folder: Path) -> tuple[list[str], list[str]]:
    from sockeye_like.data.speech.listing import Listing
    from sockeye_like.data.speech.preparing import Recipe, prepare_speech
    from sockeye_like.data.speech.statistics import report

    logger.info("Reading %s.", config.manifest)
    listing = Listing.read(str(config.manifest), config.encoding)
    facts = prepare_speech(listing, Recipe.learn(listing, config), folder, config.max_processes, not config.quiet)
    return report("Training data", facts, {})


def main(words: Sequence[str] | None = None) -> None:
    run_command(_prepare, words)


if __name__ == "__main__":
    main()

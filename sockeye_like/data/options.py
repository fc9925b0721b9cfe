"""Settings for prepared data and batches."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, option


@dataclass(frozen=True, kw_only=True)
class PreparedOptions(Options):
    """Prepared data."""

    prepared_data: str | None = option(
        None, kinds.INPUT_FOLDER, "A folder made by prepare_data, in place of the training data.", "-d",
        change=Change.PER_WORKER,
    )  # fmt: skip
    corpus_in_memory: bool = option(
        False, kinds.SWITCH, "Read the corpus into each worker's memory, for a slow disk.", change=Change.PER_WORKER
    )


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    """Batches."""

    batch_size: int = option(
        4096, kinds.integer(1), "Size of one worker's batch, in the unit of --batch-type.", "-b",
        change=Change.ON_RESUME,
    )  # fmt: skip
    batch_type: str = option(
        "word",
        kinds.choice("sentence", "word", "max-word"),
        "word: about that many target tokens. max-word: at most that many positions on either side, padding included.",
        change=Change.ON_RESUME,
    )
    batch_sentences_multiple_of: int = option(
        8, kinds.integer(1), "Round the sentences in word and max-word batches to a multiple of this.",
        change=Change.ON_RESUME,
    )  # fmt: skip
    batch_max_sentences: int | None = option(
        None, kinds.integer(1), "The most sentences in a batch, whatever --batch-size allows.", change=Change.ON_RESUME
    )


@dataclass(frozen=True, kw_only=True)
class OrderOptions(BatchOptions):
    """Batches and their order."""

    batch_order: str = option(
        "shuffled",
        kinds.choice("shuffled", "packed", "random", "shortest-first", "longest-first"),
        "shuffled groups examples of similar length and shuffles the batches; random ignores lengths; packed does too, "
        "and puts several sentences into each row.",
        change=Change.ON_RESUME,
    )
    shortest_first_epochs: int = option(
        0, kinds.integer(0), "In this many first epochs, batches go from short to long.", change=Change.ON_RESUME
    )


@dataclass(frozen=True, kw_only=True)
class BucketOptions(Options):
    """Sockeye's bucket flags, which are not needed."""

    no_bucketing: bool = option(False, kinds.SWITCH, "Batches come from sorted lengths.", change=Change.PER_LAUNCH)
    bucket_width: int = option(8, kinds.integer(1), "Batches come from sorted lengths.", change=Change.PER_LAUNCH)
    bucket_scaling: bool = option(False, kinds.SWITCH, "Batches come from sorted lengths.", change=Change.PER_LAUNCH)

    def extra_notes(self) -> Iterator[str]:
        if flags := self.changed("no_bucketing", "bucket_width", "bucket_scaling"):
            yield f"{', '.join(flags)}: not needed, since batches come from sorted lengths."

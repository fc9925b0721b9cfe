"""The settings of the prepare_data command."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds, unsupported
from sockeye_like.config.data import BucketOptions
from sockeye_like.config.options import option
from sockeye_like.config.runtime import LogOptions
from sockeye_like.config.tasks import DataOptions


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(DataOptions, LogOptions, BucketOptions):
    """Encode a corpus once, for train --prepared-data."""

    unsupported = unsupported.PREPARE_DATA

    output: str = option("", kinds.FOLDER, "The folder to write.", "-o", required=True)
    max_processes: int = option(
        1, kinds.integer(1), "Processes that split text, or threads that compute features. The result is the same."
    )
    seed: int = option(13, kinds.integer(0), "Seed of the sample that --subword learns from in a large corpus.")
    num_samples_per_shard: int = option(10_000_000, kinds.integer(1), "Not needed: the corpus is mapped whole.")
    min_num_shards: int = option(1, kinds.integer(1), "Not needed: the corpus is mapped whole.")

    def own_faults(self) -> Iterator[str]:
        if not self.names_data:
            yield f"Give the data with {self.data_flags}."

    def own_notes(self) -> Iterator[str]:
        if flags := self.changed("num_samples_per_shard", "min_num_shards"):
            yield f"{', '.join(flags)}: not needed, since the corpus is one mapped file a side."
        if not self.subword or self.task == "speech":
            yield from self.without_effect("on speech" if self.subword else "without --subword", "seed")

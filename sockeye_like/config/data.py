"""Settings for text, vocabularies and batches."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.factors import FactorCorpusOptions
from sockeye_like.config.options import Change, Options, option


@dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """Reading text."""

    encoding: str = option(
        "utf-8", kinds.ENCODING, "Encoding of the text that is read. Output is always UTF-8.", change=Change.PER_WORKER
    )


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(FactorCorpusOptions, TextOptions):
    """Training text and vocabularies."""

    source: tuple[str, ...] = option(
        (), kinds.several(kinds.INPUT_FILE), "Source side of the training text, one sentence a line; a file a corpus.",
        "-s", change=Change.PER_WORKER,
    )  # fmt: skip
    target: tuple[str, ...] = option(
        (), kinds.several(kinds.INPUT_FILE), "Target side, line for line; or a language model's text.", "-t",
        change=Change.PER_WORKER,
    )  # fmt: skip
    language_tag: str | None = option(
        None, kinds.choice("source", "target"), "Each line of this side begins with a tag, which starts the decoder."
    )
    max_seq_len: tuple[int, int] = option(
        (95, 95), kinds.pair(kinds.integer(1)), "Drop pairs with more tokens than this, not counting the end symbol."
    )
    source_vocab: str | None = option(
        None, kinds.INPUT_FILE, "Use this source vocabulary (JSON, token to id).", change=Change.PER_WORKER
    )
    target_vocab: str | None = option(
        None, kinds.INPUT_FILE, "Use this target vocabulary (JSON, token to id).", change=Change.PER_WORKER
    )
    shared_vocab: bool = option(
        False, kinds.SWITCH, "One vocabulary for both sides. Tying source and target embeddings implies it."
    )
    num_words: tuple[int, int] = option(
        (0, 0), kinds.pair(kinds.integer(0)), "Keep only this many of the most frequent tokens; 0 keeps all."
    )
    word_min_count: tuple[int, int] = option(
        (1, 1), kinds.pair(kinds.integer(1)), "Leave tokens that are rarer than this out of the vocabulary."
    )
    pad_vocab_to_multiple_of: int = option(8, kinds.integer(1), "Fill a new vocabulary up to a multiple of this size.")
    subword: str | None = option(
        None, kinds.choice("unigram", "bpe"), "The text is raw: learn a SentencePiece model of this type from it."
    )
    subword_vocab_size: int = option(8000, kinds.integer(8), "The most pieces that --subword may learn.")
    subword_model: str | None = option(
        None, kinds.INPUT_FILE, "The text is raw: split it with this SentencePiece model.", change=Change.PER_WORKER
    )

    def own_faults(self) -> Iterator[str]:
        if self.source and self.target and len(self.source) != len(self.target):
            yield "--source and --target need as many files, one for each corpus."
        if self.source_factors or self.target_factors:
            for other in self.changed("subword", "subword_model", "language_tag") + ["several corpora"] * (
                len(self.target) > 1
            ):
                yield f"Factors cannot be used with {other}."
        if self.subword and self.subword_model:
            yield "--subword learns a model and --subword-model takes one. Use one of them."
        if not self.subword and self.changed("subword_vocab_size"):
            yield "--subword-vocab-size needs --subword unigram or --subword bpe."
        if self.shares_vocabulary():
            for name in ("num_words", "word_min_count"):
                if len(set(getattr(self, name))) > 1:
                    yield (
                        f"{self.changed(name)[0]} differs between the sides, but the vocabulary is shared. "
                        "Give one value, or neither share it nor tie source and target embeddings."
                    )

    def own_notes(self) -> Iterator[str]:
        given = [self.source_vocab, self.target_vocab]
        if all(given) or (any(given) and self.shares_vocabulary()):
            yield from self.without_effect(
                "on a given vocabulary", "num_words", "word_min_count", "pad_vocab_to_multiple_of"
            )

    def shares_vocabulary(self) -> bool:
        return self.shared_vocab

    def needs_every_piece(self) -> bool:
        """Whether a vocabulary must also hold the subwords that the usual split of the text never gives."""
        return False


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
        8, kinds.integer(1), "Round the rows of word and max-word batches to this.", change=Change.ON_RESUME
    )
    batch_max_sentences: int | None = option(
        None, kinds.integer(1), "The most rows in a batch, whatever its budget allows.", change=Change.ON_RESUME
    )


@dataclass(frozen=True, kw_only=True)
class OrderOptions(BatchOptions):
    """The order of training."""

    batch_order: str = option(
        "shuffled",
        kinds.choice("shuffled", "random", "shortest-first", "longest-first"),
        "shuffled groups examples of like length and shuffles the batches; random does not look at lengths.",
        change=Change.ON_RESUME,
    )
    shortest_first_epochs: int = option(
        0, kinds.integer(0), "In this many first epochs, batches go from short to long.", change=Change.ON_RESUME
    )


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """Drawing from the corpus."""

    corpus_weights: tuple[float, ...] = option(
        (), kinds.several(kinds.POSITIVE), "Each corpus's share of the examples of an epoch. Unset: its size."
    )
    subword_sampling: float = option(
        0.0,
        kinds.real("from 0 to 1", lambda strength: 0 <= strength <= 1),
        "Split training text anew each epoch: a unigram model's exponent, say 0.5, or BPE's dropout, say 0.1.",
    )
    corpus_in_memory: bool = option(
        False, kinds.SWITCH, "Read the corpus into each worker's memory, for a slow disk.", change=Change.PER_WORKER
    )


@dataclass(frozen=True, kw_only=True)
class BucketOptions(Options):
    """Sockeye's bucket flags, which are not needed."""

    no_bucketing: bool = option(False, kinds.SWITCH, "Batches come from sorted lengths.", change=Change.PER_LAUNCH)
    bucket_width: int = option(8, kinds.integer(1), "Batches come from sorted lengths.", change=Change.PER_LAUNCH)
    bucket_scaling: bool = option(False, kinds.SWITCH, "Batches come from sorted lengths.", change=Change.PER_LAUNCH)

    def own_notes(self) -> Iterator[str]:
        if flags := self.changed("no_bucketing", "bucket_width", "bucket_scaling"):
            yield f"{', '.join(flags)}: not needed, since batches come from sorted lengths."

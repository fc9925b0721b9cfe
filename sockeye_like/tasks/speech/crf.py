"""The label n-gram of a CTC-CRF run, if it fits."""

import math

from sockeye_like.config.train import TrainConfig
from sockeye_like.data.speech.label_ngram import LabelNgram, TooManyStates, estimate
from sockeye_like.data.speech.prepared import SpeechCorpus
from sockeye_like.errors import UserError

MOST_ARCS = 10_000_000
#: Of the sums that the loss keeps for a batch: two float64 numbers a state and encoder frame
MOST_BYTES = 4 * 2**30


def label_ngram_for(corpus: SpeechCorpus, config: TrainConfig) -> LabelNgram:
    classes, longest = len(corpus.units.vocabulary), int(corpus.lengths.max())
    in_batch = longest * config.batch_size if config.batch_type == "sentence" else max(longest, config.batch_frames)
    most = min(MOST_ARCS // classes, MOST_BYTES // (16 * math.ceil(in_batch / config.frames_in_one)))
    try:
        return estimate(corpus.labels, classes, config.crf_order, config.crf_smoothing != "none", most)
    except TooManyStates as excess:
        lower = f"--crf-order {excess.order - 1}, " * (excess.order > 2)
        raise UserError(
            f"--crf-order {config.crf_order} does not fit: with {classes:,} classes it has {excess.states:,} states or "
            f"more, and there is room for {most:,}. The limits are {MOST_ARCS:,} arcs, and {MOST_BYTES // 2**30} GB "
            f"a batch. Use {lower}fewer units or a smaller batch."
        ) from None

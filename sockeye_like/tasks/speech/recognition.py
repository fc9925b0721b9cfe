"""From features to labels, by the search that suits the model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sockeye_like.config.transcribe import RecognitionOptions
from sockeye_like.data.speech.filterbank import Features
from sockeye_like.data.vocabulary import BOS, EOS, PAD, UNK
from sockeye_like.errors import UserError
from sockeye_like.models.incremental import Decoding, IncrementalDecoder
from sockeye_like.models.predictor import Labels, Predictions
from sockeye_like.models.recognizers import AttentionRecognizer, Recognizer, Transducer
from sockeye_like.nn.front_end import is_real
from sockeye_like.search.beam import Goal, Search, Stepper, beam_search
from sockeye_like.search.ctc import ctc_greedy, ctc_prefix_search, ctc_spans
from sockeye_like.search.joint_ctc import JointCtc
from sockeye_like.search.scoring import Hypothesis
from sockeye_like.search.transducer import transducer_beam, transducer_greedy
from sockeye_like.tasks.speech.batches import padded_features

_JOINT_CTC_WEIGHT = 0.5
#: The classes after the blank that spell nothing
_SILENT = slice(UNK, EOS + 1)


@dataclass(frozen=True)
class Recognized:
    labels: Sequence[int]
    log_probability: float
    #: The first and the last encoder frame of each label, where the model can tell
    spans: Sequence[tuple[int, int]] | None


def ctc_weight_for(model: Recognizer, options: RecognitionOptions) -> float:
    only_ctc, given = type(model) is Recognizer, options.ctc_weight
    if given is None:
        has_both = isinstance(model, AttentionRecognizer) and model.ctc is not None
        return 1.0 if only_ctc else _JOINT_CTC_WEIGHT * has_both
    if given and model.ctc is None:
        raise UserError(f"--ctc-weight {given:g} needs a model that was trained with CTC, and this one was not.")
    if (only_ctc and given < 1) or (isinstance(model, Transducer) and 0 < given < 1):
        raise UserError(f"--ctc-weight {given:g} mixes CTC with an attention decoder, and this model has none.")
    return given


@torch.inference_mode()
def recognize(
    model: Recognizer,
    recordings: Sequence[Features],
    options: RecognitionOptions,
    at_each_step: Callable[[], None] = lambda: None,
) -> list[Recognized]:
    """Each recording must have a frame. They are batched by length, and come back in order."""
    order, found = sorted(range(len(recordings)), key=lambda index: len(recordings[index])), dict[int, Recognized]()
    for start in range(0, len(order), options.batch_size):
        at_each_step()
        rows, front_end = order[start : start + options.batch_size], model.front_end
        features, lengths = (part.to(front_end.mean.device) for part in padded_features([recordings[i] for i in rows]))
        states, lengths = model.encode(*front_end.expanded(front_end.normalized(features, lengths), lengths))
        found.update(zip(rows, _search(model, states, lengths, options, at_each_step), strict=True))
    return [found[index] for index in range(len(recordings))]


def _search(
    model: Recognizer, states: Tensor, lengths: Tensor, options: RecognitionOptions, at_each_step: Callable[[], None]
) -> list[Recognized]:
    weight, beam_size, counts = ctc_weight_for(model, options), options.beam_size, lengths.tolist()
    if isinstance(model, Transducer) and not weight:
        return [_transduce(model, own[:count], beam_size) for own, count in zip(states, counts, strict=True)]
    ctc = None if model.ctc is None else model.ctc(states).log_softmax(2)
    if isinstance(model, AttentionRecognizer) and weight < 1:
        decoder = IncrementalDecoder(model.target_embedding, model.decoder, model.output)
        stepper: Stepper = Decoding(decoder, states, model.memory_bias(states, lengths))
        if ctc is not None and weight:
            stepper = JointCtc(stepper, ctc, is_real(lengths, states.size(1)), weight, EOS)
        goals, search = [Goal(count, 2 * count + 1) for count in counts], Search(BOS, EOS, (PAD, UNK, BOS), beam_size)
        best = [first for first, *_ in beam_search(stepper, goals, search, states.device, at_each_step)]
    else:
        assert ctc is not None
        ctc[:, :, _SILENT] = -torch.inf
        best = [_by_ctc(own[:count], beam_size) for own, count in zip(ctc, counts, strict=True)]
    return [
        Recognized(*one, None if ctc is None else ctc_spans(ctc[row, : counts[row]], one.tokens))
        for row, one in enumerate(best)
    ]


def _by_ctc(log_probabilities: Tensor, beam_size: int) -> Hypothesis:
    return ctc_greedy(log_probabilities) if beam_size == 1 else ctc_prefix_search(log_probabilities, beam_size)


def _transduce(model: Transducer, states: Tensor, beam_size: int) -> Recognized:
    joint = functools.partial(_joint, model, model.projection(states), Predictions(model.predictor, BOS))
    path = (
        transducer_greedy(joint, len(states)) if beam_size == 1 else transducer_beam(joint, len(states), beam_size)[0]
    )
    return Recognized(path.labels, path.log_probability, [(frame, frame) for frame in path.frames])


def _joint(model: Transducer, frames: Tensor, predict: Predictions, frame: int, sequences: Sequence[Labels]) -> Tensor:
    log_probabilities: Tensor = model.output((frames[frame] + predict(sequences)).tanh()).log_softmax(1)
    log_probabilities[:, _SILENT] = -torch.inf
    return log_probabilities

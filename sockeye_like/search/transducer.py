"""Batched beam search with a transducer. Class 0 is the blank, and a beam of one is greedy search.

At each step every hypothesis takes a label or moves on a frame (Saon et al., 2020). So the whole batch keeps its
shape, and the host only asks now and then whether all have ended.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Without a limit, a model whose blank is never likely would stay on one frame for ever.
MOST_LABELS_A_FRAME = 5

#: From (rows, hypotheses, size) encoder states and predictor states to the log-probabilities of the classes
Joint = Callable[[Tensor, Tensor], Tensor]
#: From each hypothesis's newest label and its memory, which is None at first, to its state and its new memory
Predict = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]

#: A text is known by a hash, which wraps around in 64 bits.
_MULTIPLIER = 6364136223846793005


class Path(NamedTuple):
    log_probability: float
    labels: list[int]
    #: Where each label was emitted, and how likely it was there, on the likeliest of the alignments that were merged
    frames: list[int]
    probabilities: list[float]


class _Beam(NamedTuple):
    """(rows, hypotheses) each. An empty place has a score of minus infinity."""

    scores: Tensor
    frames: Tensor
    #: The labels so far on the present frame
    counts: Tensor
    last_labels: Tensor
    #: Of the text, and of the text without its last label
    keys: Tensor
    parent_keys: Tensor


def transducer_search(
    states: Tensor, lengths: Tensor, joint: Joint, predict: Predict, start: int, beam_size: int
) -> list[Path]:
    """The best path of each row of (rows, frames, size) states. `lengths` is on their device."""
    rows, zeros = torch.arange(len(states), device=states.device)[:, None], lengths.new_zeros(len(states), beam_size)
    scores = torch.arange(beam_size, device=states.device).expand_as(zeros).eq(0).float().log()
    beam = _Beam(scores, zeros, zeros, zeros, zeros + 1, zeros)
    predicted, memory = _advance(predict, zeros + start, None)
    history, endings, best = [], [], torch.full_like(scores[:, 0], -torch.inf)
    for step in range(1, states.size(1) * (MOST_LABELS_A_FRAME + 1) + 1):
        choices = joint(states[rows, beam.frames.clamp(max=states.size(1) - 1)], predicted).float()
        scores, places = _candidates(beam, choices).flatten(1).topk(beam_size)
        parents, labels = places // choices.size(2), places % choices.size(2)
        beam, emits = _Beam(*(part.gather(1, parents) for part in beam)), labels > 0
        history.append(torch.stack((parents, labels, beam.frames, choices.flatten(1).gather(1, places).exp())))
        frames = beam.frames + ~emits
        endings.append(scores.masked_fill(frames < lengths[:, None], -torch.inf))
        beam = _Beam(
            scores.masked_fill(frames >= lengths[:, None], -torch.inf),
            frames,
            (beam.counts + 1) * emits,
            labels.where(emits, beam.last_labels),
            (beam.keys * _MULTIPLIER + labels).where(emits, beam.keys),
            beam.keys.where(emits, beam.parent_keys),
        )
        predicted, memory = predicted[rows, parents], memory[rows, parents]
        predicted, memory = (
            new.where(emits.view(*emits.shape, *[1] * (new.ndim - 2)), old)
            for new, old in zip(_advance(predict, labels, memory), (predicted, memory), strict=True)
        )
        best = best.maximum(endings[-1].amax(1))
        # The longest row cannot have ended before its last frame.
        if step >= states.size(1) and step % (MOST_LABELS_A_FRAME + 1) == 0:  # noqa: SIM102
            if (beam.scores.logsumexp(1) <= best).all():
                break
    steps = torch.cat((torch.stack(history), torch.stack(endings)[:, None]), 1).cpu()
    return [_traced_back(own.numpy()) for own in steps.permute(2, 0, 3, 1)]


def _advance(predict: Predict, labels: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
    states, memory = predict(labels.flatten(), None if memory is None else memory.flatten(0, 1))
    return states.unflatten(0, labels.shape), memory.unflatten(0, labels.shape)


def _candidates(beam: _Beam, choices: Tensor) -> Tensor:
    """(rows, hypotheses, classes) scores. Where two ways lead to one text, the likelier gets the mass of both."""
    scores = beam.scores[:, :, None] + choices
    blanks, labels = scores[:, :, 0], scores[:, :, 1:]
    labels = labels.masked_fill(beam.counts[:, :, None] >= MOST_LABELS_A_FRAME, -torch.inf)
    # A hypothesis's blank meets the label by which its parent catches up with it.
    is_open = beam.scores > -torch.inf
    is_parent = (beam.parent_keys[:, :, None] == beam.keys[:, None]) & is_open[:, :, None] & is_open[:, None]
    has_parent, parents = is_parent.max(2)
    # The last place takes what belongs nowhere.
    flat = torch.nn.functional.pad(labels.flatten(1), (0, 1), value=-torch.inf)
    places = (parents * labels.size(2) + beam.last_labels - 1).masked_fill(~has_parent, flat.size(1) - 1)
    rivals = flat.gather(1, places)
    both, is_likelier = blanks.logaddexp(rivals), blanks >= rivals
    labels = flat.scatter(1, places, both.masked_fill(is_likelier, -torch.inf))[:, :-1].view(labels.shape)
    return torch.cat((both.masked_fill(~is_likelier, -torch.inf)[:, :, None], labels), 2)


def _traced_back(steps: Any) -> Path:
    """`steps` is (steps, hypotheses, 5): the parent, the label, its frame and probability, and a final score."""
    last, place = divmod(int(steps[:, :, 4].argmax()), steps.shape[1])
    path = Path(float(steps[last, place, 4]), [], [], [])
    for step in steps[last::-1]:
        place, label, frame, probability, _ = step[int(place)].tolist()
        if label:
            for own, value in zip(path[1:], (int(label), int(frame), probability), strict=True):
                own.insert(0, value)  # type: ignore[attr-defined]
    return path

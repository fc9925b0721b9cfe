"""Batched beam search with a transducer. Class 0 is the blank, and a beam of one is greedy search.

On a frame, the hypotheses take labels in rounds, for as long as that can lead into the beam. Each step is one round of
every row, on whichever frame the row has reached. So the batch keeps its shape, and the host only asks now and then
whether all rows have ended.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: Without a limit, a model whose blank is never likely would stay on one frame forever.
MOST_LABELS_A_FRAME = 5

#: From (rows, 1, size) encoder states and (rows, hypotheses, size) predictor states to the classes' log-probabilities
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


class _Texts(NamedTuple):
    """(rows, hypotheses, ...) each."""

    keys: Tensor
    #: The place of the last label in the history of the search, or -1
    nodes: Tensor
    predicted: Tensor
    memory: Tensor

    def at(self, places: Tensor) -> "_Texts":
        rows = torch.arange(len(places), device=places.device)[:, None]
        return _Texts(*(part[rows, places] for part in self))


def transducer_search(
    states: Tensor, lengths: Tensor, joint: Joint, predict: Predict, start: int, beam_size: int
) -> list[Path]:
    """The best path of each row of (rows, frames, size) states. `lengths` is on their device."""
    rows, slots = (torch.arange(count, device=states.device) for count in (len(states), beam_size))
    zeros, rounds_a_frame = lengths.new_zeros(len(states), beam_size), MOST_LABELS_A_FRAME + 1
    # The hypotheses of all rounds on the present frame, the newest first. An empty place scores minus infinity.
    texts = _Texts(zeros + 1, zeros - 1, *_advance(predict, zeros + start, None)).at(zeros.repeat(1, rounds_a_frame))
    scores, frames, rounds = slots.expand_as(zeros).eq(0).float().log(), zeros[:, 0], zeros[:, 0]
    earlier = torch.full_like(scores, -torch.inf).repeat(1, MOST_LABELS_A_FRAME)
    history, best_scores, best_nodes = [], scores[:, 0], texts.nodes[:, 0]
    for step in range(states.size(1) * rounds_a_frame):
        choices = joint(states[rows, frames.clamp(max=states.size(1) - 1), None], texts.predicted[:, :beam_size])
        choices = choices.float()
        done, nodes = _after_blank(texts, scores + choices[:, :, 0], earlier)
        kept, kept_places = done.topk(beam_size)

        longer, places = (scores[:, :, None] + choices[:, :, 1:]).flatten(1).topk(beam_size)
        # What is already less likely than a full beam's last can only fall further.
        longer = longer.masked_fill((longer <= kept[:, -1:]) | (rounds[:, None] == MOST_LABELS_A_FRAME), -torch.inf)
        parents, labels = texts.at(places // (choices.size(2) - 1)), places % (choices.size(2) - 1) + 1
        probabilities = choices[:, :, 1:].flatten(1).gather(1, places).exp().double()
        history.append(torch.stack((parents.nodes, labels, frames[:, None] + zeros, probabilities), 2))
        keys, new_nodes = parents.keys * _MULTIPLIER + labels, zeros + slots + step * beam_size
        extended = _Texts(keys, new_nodes, *_advance(predict, labels, parents.memory))

        moves, texts = longer[:, 0] == -torch.inf, texts._replace(nodes=nodes)
        texts = _Texts(
            *(
                torch.cat((on.where(moves.view(-1, *[1] * (on.ndim - 1)), new), old[:, :-beam_size]), 1)
                for on, new, old in zip(texts.at(kept_places), extended, texts, strict=True)
            )
        )
        scores, frames, rounds = kept.where(moves[:, None], longer), frames + moves, (rounds + 1) * ~moves
        # Greedy search never goes back to a blank that it has passed over.
        earlier = done[:, :-beam_size].masked_fill(moves[:, None] | (beam_size == 1), -torch.inf)
        ends = moves & (frames == lengths)
        best_scores, best_nodes = scores[:, 0].where(ends, best_scores), texts.nodes[:, 0].where(ends, best_nodes)
        if step + 1 >= states.size(1) and step % rounds_a_frame == 0 and (frames >= lengths).all():
            break
    endings = torch.stack((best_nodes, best_scores.double())).T.repeat(1, 2)[:, None]
    return [_traced_back(nodes) for nodes in torch.cat((*history, endings), 1).cpu().numpy()]


def _advance(predict: Predict, labels: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
    states, memory = predict(labels.flatten(), None if memory is None else memory.flatten(0, 1))
    return states.unflatten(0, labels.shape), memory.unflatten(0, labels.shape)


def _after_blank(texts: _Texts, newest: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
    """The scores and nodes of all that have taken the frame's blank. A text that came twice has the mass of both."""
    keys, earlier_keys = texts.keys.split((newest.size(1), earlier.size(1)), 1)
    nodes, earlier_nodes = texts.nodes.split((newest.size(1), earlier.size(1)), 1)
    is_same = (keys[:, :, None] == earlier_keys[:, None]) & (newest > -torch.inf)[:, :, None]
    rivals, places = earlier[:, None].where(is_same, -torch.inf).max(2)
    scores = torch.cat((newest.logaddexp(rivals), earlier.masked_fill(is_same.any(1), -torch.inf)), 1)
    return scores, torch.cat((nodes.where(newest >= rivals, earlier_nodes.gather(1, places)), earlier_nodes), 1)


def _traced_back(nodes: Any) -> Path:
    """Each node has its parent, its label, its frame and its probability. The last has the best node and its score."""
    (node, score), taken = nodes[-1, :2], list[Any]()
    while node >= 0:
        node, label, frame, probability = nodes[int(node)].tolist()
        taken.insert(0, (int(label), int(frame), probability))
    return Path(float(score), *([emission[part] for emission in taken] for part in range(3)))

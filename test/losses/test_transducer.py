import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sockeye_like.losses.transducer import transducer_losses


def by_enumeration(log_probabilities, labels):
    """`log_probabilities` are (T, U + 1, classes). Every alignment ends in a blank."""
    steps, paths = len(log_probabilities) + len(labels), []
    for emitting in itertools.combinations(range(steps - 1), len(labels)):
        time = place = total = 0
        for step in range(steps):
            total = total + log_probabilities[time, place, labels[place] if step in emitting else 0]
            time, place = (time, place + 1) if step in emitting else (time + 1, place)
        paths.append(total)
    return -torch.stack(paths).logsumexp(0)


@pytest.mark.parametrize("slice_cells", [1, 7, None])
def test_the_loss_and_its_gradients_by_enumeration(slice_cells):
    torch.manual_seed(0)
    texts, lengths, output = [[1, 1, 3], [], [2, 3, 1, 2], [2]], [4, 3, 1, 5], torch.nn.Linear(6, 4).double()
    frames, predictions = (torch.randn(4, 5, 6, dtype=torch.float64, requires_grad=True) for _ in range(2))
    labels = torch.tensor([text + [0] * (4 - len(text)) for text in texts])
    counts = torch.tensor(list(map(len, texts)))
    ours = transducer_losses(frames, torch.tensor(lengths), predictions, labels, counts, output, slice_cells).sum()
    joint = output((frames[:, :, None] + predictions[:, None]).tanh()).log_softmax(3)
    plain = sum(by_enumeration(row[:length], text) for row, length, text in zip(joint, lengths, texts, strict=True))
    leaves = [frames, predictions, *output.parameters()]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, leaves)) for loss in (ours, plain)))


def long_loss(output):
    frames, predictions = torch.randn(2, 470, 8, requires_grad=True), torch.randn(2, 21, 8)
    return transducer_losses(
        frames, torch.tensor([470] * 2), predictions, torch.ones(2, 20).long(), torch.tensor([20] * 2), output
    ).sum()


def test_uniform_outputs_on_a_long_recording():
    output = torch.nn.Linear(8, 50)
    torch.nn.init.zeros_(output.weight), torch.nn.init.zeros_(output.bias)
    assert long_loss(output).item() == pytest.approx(2 * (490 * math.log(50) - math.log(math.comb(489, 20))), rel=1e-6)


def test_the_joint_never_exists_at_once_nor_is_it_kept():
    made, kept = [], []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), named=None):
            result = operator(*arguments, **named or {})
            made.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watching():
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            loss = long_loss(torch.nn.Linear(8, 4000))
        loss.backward()
    assert max(made) <= 2**20 and sum(kept) < 2 * 470 * 21 * 4000 / 40

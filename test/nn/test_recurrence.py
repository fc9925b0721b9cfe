import pytest
import torch

from sockeye_like.nn.recurrent import Ssru


@pytest.mark.parametrize("length", [1, 7])
def test_ssru_and_its_gradients_against_the_plain_loop(length):
    torch.manual_seed(0)
    layer, states = Ssru(4), torch.randn(3, length, 4, requires_grad=True)
    cell, cells = 0, []
    for step in states.unbind(1):
        kept = layer.forget_gate(step).sigmoid()
        cells.append(cell := kept * cell + (1 - kept) * layer.linear(step))
    outputs = layer(states), torch.stack(cells, 1).relu()
    torch.testing.assert_close(
        *((output, torch.autograd.grad(output.sin().sum(), [states, *layer.parameters()])) for output in outputs)
    )

import pytest
import torch

from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.norms import AddNorm


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_it_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    states = torch.ones(1001, 301, requires_grad=True)
    output = Dropout(rate)(states)
    dropped = output == 0
    assert dropped.float().mean().item() == pytest.approx(rate, abs=0.004)
    assert (dropped[:, 1:] & dropped[:, :-1]).float().mean().item() == pytest.approx(rate**2, abs=0.004)
    assert output.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
    assert torch.equal(torch.autograd.grad(output.sum(), states)[0], output)


def test_masks_follow_torchs_seed():
    def mask(seed):
        torch.manual_seed(seed)
        return Dropout(0.5)(torch.ones(99)).tolist()

    assert mask(1) == mask(1) != mask(2)
    assert Dropout(0.5).eval()(torch.ones(9)).tolist() == [1] * 9


def test_clamping_keeps_half_precision_finite():
    large = torch.full((1, 2), 60_000.0).half()
    assert AddNorm("r", 2, 0.0, clamp=False)(large, large).isinf().all()
    assert AddNorm("r", 2, 0.0, clamp=True)(large, large).tolist() == [[65504, 65504]]

import pytest
import torch

from sockeye_like.nn.attention import SelfAttention, padding_bias


@pytest.mark.parametrize("causal", [True, False])
def test_the_training_path_equals_torchs_fused_attention(causal):
    layer, states, results = SelfAttention(12, 3, 0.0), torch.randn(2, 5, 12, requires_grad=True), []
    bias = None if causal else padding_bias(torch.arange(5) >= torch.tensor([[5], [2]]), torch.float32)
    for training in (True, False):
        output = layer.train(training)(states, bias, causal)
        results.append((output, torch.autograd.grad(output.square().sum(), [states, *layer.parameters()])))
    torch.testing.assert_close(*results)

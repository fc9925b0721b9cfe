import pytest
import torch

pytestmark = pytest.mark.eager


def test_the_saved_weights_average_those_of_the_same_run_without_an_average(run):
    plain = run.beside("plain")
    run.train("--max-updates 8 --checkpoint-interval 2 --ema-decay 0.3")
    plain.train("--max-updates 8 --checkpoint-interval 1")
    mean = plain.weights("params.00000")
    for update in range(1, 9):
        decay, weights = min(0.3, update / (update + 9)), plain.weights(f"params.{update:05d}")
        mean = {name: decay * mean[name] + (1 - decay) * weights[name] for name in mean}
    torch.testing.assert_close(run.weights(), mean)
    assert run.column("perplexity-val")[-1] != plain.column("perplexity-val")[-1]

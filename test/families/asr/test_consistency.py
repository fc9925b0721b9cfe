import pytest
import torch
from torch.nn.functional import kl_div

from sockeye_like import UserError
from sockeye_like.losses.ctc import consistency_loss
from sockeye_like.storage.weights import load_weights
from test.helpers.runs import NO_DROPOUT, assert_close_run
from test.helpers.speech import CHUNKS


def test_the_loss_and_its_gradient_are_those_of_two_divergences_from_fixed_targets():
    logits = torch.randn(4, 5, 7, generator=torch.Generator().manual_seed(0), requires_grad=True)
    lengths, expected = [5, 3, 5, 3], 0
    for row, length in enumerate(lengths):
        view, other = (logits[place, :length].log_softmax(1) for place in (row, (row + 2) % 4))
        expected += kl_div(view, other.detach(), reduction="sum", log_target=True) / 2
    found = consistency_loss(logits, torch.arange(5) < torch.tensor(lengths)[:, None])
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in (found, expected)))


@pytest.mark.parametrize("objective", ["ctc", "ctc-crf", "attention --ctc-weight 0.3", "transducer --ctc-weight 0.3"])
def test_two_views_that_cannot_differ_train_as_one(run, objective):
    plain, flags = run.beside("plain"), f"--objective {objective} {NO_DROPOUT} --max-updates 3 --optimizer sgd"
    run.train(f"{flags} --r-drop 2")
    plain.train(flags)
    assert_close_run(run, plain)


def test_views_that_differ_are_pulled_together(run):
    weak, flags = run.beside("weak"), "--time-masks 2 --max-updates 3 --optimizer sgd"
    run.train(f"{flags} --r-drop 20")
    weak.train(f"{flags} --r-drop 1e-9")
    assert not torch.allclose(run.weights()["ctc.weight"], weak.weights()["ctc.weight"], atol=1e-4)


@pytest.mark.parametrize("chunks", ["", CHUNKS])
def test_intermediate_ctc_trains_the_lower_half_as_a_model_of_its_own(run, chunks):
    flags = f"{chunks} {NO_DROPOUT} --max-updates 1 --optimizer sgd --execution eager"
    run.train(f"{flags} --num-layers 2 --intermediate-ctc-weight 0.99999")
    first, shallow = run.folder / "params.00000", run.beside("shallow")
    shallow.train(f"{flags} --params {first} --ignore-extra-params")
    for name, weights in run.weights().items():
        expected = shallow.weights().get(name, load_weights(first)[name])
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("flag", ["--r-drop", "--intermediate-ctc-weight"])
def test_a_model_without_ctc_is_refused(run, flag):
    with pytest.raises(UserError, match=f"{flag}.*CTC"):
        run.train(f"--objective attention {flag} 0.5")

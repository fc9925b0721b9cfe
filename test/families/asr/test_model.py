import copy
import re

import pytest
import torch
import torch.distributed as dist

from sockeye_like.nn.norms import MaskedBatchNorm
from test.helpers.asr import SHAPES, tiny
from test.helpers.processes import rank, succeed
from test.helpers.tracing import DEFAULT_TRACER, trace, under_tracers, use_tracer


def inputs(model, features, lengths, labels=3):
    target = [torch.randint(1, 9, (len(lengths), labels, 1))] * hasattr(model, "output")
    return *model.arranged(features, torch.tensor(lengths)), *target


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("length", [288, 287, 1])
def test_padding_does_not_leak(name, length):
    model, features = tiny(name).eval(), torch.randn(2, 363, 7)
    (alone,), (frames,) = model.encode(*inputs(model, features[:1, :length], [length])[:2])
    beside, lengths = model.encode(*inputs(model, features, [length, 363])[:2])
    assert frames == lengths[0] == len(alone)
    torch.testing.assert_close(beside[0, :frames], alone, atol=1e-4, rtol=0)


def test_level_normalization_undoes_a_gain_and_keeps_the_spectrum():
    front_end, features = tiny("rnn").front_end, torch.randn(1, 9, 7)
    loud, quiet = front_end.normalized(torch.cat((features, features - 4.6)), torch.ones(2, 9, dtype=bool))
    torch.testing.assert_close(loud, quiet)
    assert (loud - features[0]).std() < 1e-6


TRACED = [("rotary", (32, 20), 3), *((name, (1,), 1) for name in SHAPES)]


@pytest.mark.long
@under_tracers(TRACED, [case for case in TRACED if case[0] in ("batch norm", "transformer", "one way")])
def test_a_trace_equals_the_eager_model_on_other_shapes(tracer, case):
    name, lengths, labels = case
    # An export takes seconds for each layer. Only recurrent ones have code of their own between the layers.
    model = tiny(name, num_layers=1) if tracer != DEFAULT_TRACER and name != "one way" else tiny(name)
    traced = trace(model, inputs(model, torch.randn(len(lengths), max(lengths), 7), lengths, labels))
    for lengths, labels in (([9], 1), ([1, 1], 2), ([77, 3, 50], 6)):
        given, results = inputs(model, torch.randn(len(lengths), max(lengths), 7), lengths, labels), []
        for module in (traced, model):
            torch.manual_seed(1)
            outputs = module(*given)
            loss = sum(output.sin().sum() for output in outputs)
            results.append((outputs, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["rms, grouped", "rotary"])
def test_the_norm_and_the_key_value_heads_reach_every_layer(name):
    for place, parameter in tiny(name).named_parameters():
        assert not (re.search("before_|final", place) and place.endswith("bias"))
        if "key_value" in place:
            assert len(parameter) == (8 + 4 + 4 if "query_key_value" in place else 4 + 4)


def test_cached_decoding_equals_the_full_forward_pass():
    model = tiny("rotary").eval()
    features, lengths, target = inputs(model, torch.randn(2, 40, 7), [40, 21], labels=5)
    with torch.inference_mode():
        decoding = model.cached_decoder()(*model.encode(features, lengths))
        stepped = torch.stack([decoding.step(tokens) for tokens in target.unbind(1)], 1)
        torch.testing.assert_close(stepped, model(features, lengths, target)[-1])


def compare_with_torchs_batch_norm(tracer):
    use_tracer(pytest.MonkeyPatch(), tracer)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    states, real = torch.randn(4, 6, 3, requires_grad=True), torch.arange(6) < torch.tensor([[6], [2], [1], [4]])
    ours, theirs, local = MaskedBatchNorm(3), torch.nn.BatchNorm1d(3), slice(2 * rank(), 2 * rank() + 2)
    fresh = copy.deepcopy(ours)
    traced = trace(ours, (states[:1], real[:1, :, None].float()))
    ours.load_state_dict(fresh.state_dict())
    losses = (
        traced(states[local], real[local, :, None].float())[real[local]].sin().sum(),
        theirs(states[real]).sin().sum(),
    )
    torch.testing.assert_close(*(torch.autograd.grad(loss, states)[0][local] for loss in losses))
    torch.testing.assert_close((ours.mean, ours.variance), (theirs.running_mean, theirs.running_var))


def test_batch_norm_over_two_workers_is_torchs_over_all_real_frames(tracer):
    succeed(2, compare_with_torchs_batch_norm, tracer)

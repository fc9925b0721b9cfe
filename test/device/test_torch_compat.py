"""Each test takes a private part of torch away, and must still get the right result."""

import collections
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sockeye_like import load
from sockeye_like.device import torch_compat
from sockeye_like.training.tracing.execution import executable


@pytest.mark.parametrize("name", ["trace", "optimized_execution", "TracerWarning"])
def test_without_a_part_of_jit_the_trace_is_exported(monkeypatch, name):
    monkeypatch.delattr(torch.jit, name, raising=False)
    model, points = nn.Linear(3, 2), torch.randn(7, 3)
    runnable = executable(model, "trace", (torch.randn(2, 3),), required=True)
    assert "torch.export" in runnable.description and torch.equal(runnable.module(points), model(points))


def test_ddp_with_either_name_for_its_buffer_sync(monkeypatch):
    class Old:
        def __init__(self, module, broadcast_buffers=True):
            self.at_start = self.broadcast_buffers = broadcast_buffers

    class New:
        def __init__(self, module, forward_sync_buffers=True):
            self.forward_sync_buffers = forward_sync_buffers

    for kind, expected in (
        (Old, {"at_start": True, "broadcast_buffers": False}),
        (New, {"forward_sync_buffers": False}),
    ):
        monkeypatch.setattr(torch_compat, "DistributedDataParallel", kind)
        assert vars(torch_compat.ddp_without_buffer_sync(nn.Identity())) == expected


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_step_is_skipped_even_if_adam_ignores_found_inf(monkeypatch, is_ignored):
    class Deaf(torch.optim.Adam):
        def step(self):
            vars(self).pop("found_inf", None)
            super().step()

    if is_ignored:
        monkeypatch.setattr(torch.optim, "Adam", Deaf)
    monkeypatch.setattr(torch_compat, "fused_step_can_skip", torch_compat.fused_step_can_skip.__wrapped__)
    weight = torch.zeros(1)
    weight.grad, optimizer = torch.ones(1), torch.optim.Adam([weight], lr=0.5, fused=True)
    for usable, expected in ((False, 0), (True, -0.5), (False, -0.5)):
        torch_compat.step_if(optimizer, torch.tensor(usable))
        assert weight.item() == pytest.approx(expected)


def test_copying_without_foreach(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_", raising=False)
    targets = [torch.zeros(2, dtype=torch.bfloat16), torch.zeros(1)]
    torch_compat.copy_each(targets, [torch.ones(2), torch.full((1,), 3.0)])
    assert [target.tolist() for target in targets] == [[1, 1], [3]]


@pytest.mark.parametrize("is_gone", [False, True])
def test_mapping_leaves_without_pytree(monkeypatch, is_gone):
    if is_gone:
        monkeypatch.setitem(sys.modules, "torch.utils._pytree", None)
    Pair = collections.namedtuple("Pair", "left right")
    mapped = torch_compat.map_leaves(
        lambda leaf: leaf * 2, {"a": [1, (2, "x")], "b": Pair(3, collections.OrderedDict(c=4))}
    )
    assert mapped == {"a": [2, (4, "xx")], "b": (6, {"c": 8})} and type(mapped["b"].right) is collections.OrderedDict


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_cpu_features_without_torchs_list(monkeypatch):
    features = ["sse4a", "avx2", "avx512_f", "avx512_bf16", "made_up"]
    expected = list(map(torch_compat.cpu_has, features))
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert list(map(torch_compat.cpu_has, features)) == expected


def test_a_module_whose_hooks_cannot_be_seen_may_have_some():
    layer = nn.Linear(2, 2)
    assert not torch_compat.may_have_forward_hooks(layer)
    del layer._forward_hooks
    assert torch_compat.may_have_forward_hooks(layer)


def test_tf32_without_the_old_switch(monkeypatch):
    backend = SimpleNamespace(fp32_precision="none")
    cudnn = SimpleNamespace(conv=backend, rnn=backend)
    monkeypatch.setattr(torch, "backends", SimpleNamespace(cuda=SimpleNamespace(matmul=backend), cudnn=cudnn))
    with torch_compat.allowing_tf32(True):
        assert backend.fp32_precision == "tf32"
    assert vars(backend) == {"fp32_precision": "none"}


def tf32_switches():
    """The new ones and the old ones. Those that torch refuses to tell are None."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    found = [backend.fp32_precision for backend in (matmul, cudnn.conv, cudnn.rnn)]
    for read in (lambda: matmul.allow_tf32, lambda: cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append(None)
    return found


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize(
    "callers_setting",
    [
        lambda: None,
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
def test_tf32_is_set_and_put_back_whichever_switch_the_caller_has_used(callers_setting, allowed):
    try:
        callers_setting()
        before = tf32_switches()
        with torch_compat.allowing_tf32(allowed):
            assert tf32_switches()[:5] == ["tf32" if allowed else "ieee"] * 3 + [allowed] * 2
        assert tf32_switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            backend.fp32_precision = "none"
        torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize("is_gone", [False, True])
def test_products_without_onednns_operators(monkeypatch, is_gone):
    if is_gone:
        monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(), raising=False)
    states, weight, bias = torch.randn(5, 8), torch.randn(3, 8), torch.randn(3)
    torch.testing.assert_close(torch_compat.onednn_linear(states, weight, bias), states @ weight.T + bias)
    torch.testing.assert_close(torch_compat.packed_linear(weight, None)(states), states @ weight.T)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_gone", [False, True])
def test_int8_without_torch_ao(monkeypatch, is_gone):
    if is_gone:
        monkeypatch.setitem(sys.modules, "torch.ao.quantization", None)
    torch.manual_seed(0)
    model, states = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4, bias=False)), torch.randn(6, 32)
    small = torch_compat.with_int8_linear_layers(model)
    assert not any(isinstance(module, nn.Linear) or module.training for module in small.modules())
    assert type(model[0]) is nn.Linear and not torch.equal(small(states), model(states))
    torch.testing.assert_close(small(states), model(states), atol=0.03, rtol=0)


def test_an_int8_model_translates_without_torch_ao(monkeypatch, trained):
    monkeypatch.setitem(sys.modules, "torch.ao.quantization", None)
    assert load(trained.folder, dtype="int8").translate(["a b c", "h d"]) == ["B C A", "D H"]

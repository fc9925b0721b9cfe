"""The second device must fail where CUDA would, or the other cases would prove nothing."""

import inspect
from unittest import mock

import pytest
import torch
from torch import nn

from sockeye_like import UserError
from sockeye_like.device import cuda
from sockeye_like.device.devices import choose_device
from sockeye_like.device.options import DeviceOptions
from test.second_device import NAME, events
from test.second_device.backend import DEVICE, DeviceModule

MIXES = {
    "a sum": lambda ours, host: ours + host,
    "a product": lambda ours, host: ours @ host,
    "a concatenation": lambda ours, host: torch.cat((ours, host)),
    "a mask": lambda ours, host: ours.masked_fill(host > 0, 0),
    "an index into the CPU": lambda ours, host: host[ours.long()],
    "a CPU scalar that is written": lambda ours, host: host.sum().add_(ours.sum()),
    "a layer left behind": lambda ours, host: nn.GRU(2, 2)(ours),
    "a sparse matrix left behind": lambda ours, host: host.to_sparse_csr().to(DEVICE) @ host,
    "the CPU's generator": lambda ours, host: ours.normal_(generator=torch.Generator()),
}
WAITS = {
    "a number": lambda ours: ours.sum().item(),
    "a branch": lambda ours: bool(ours.any()),
    "a list": lambda ours: ours.tolist(),
    "nonzero": lambda ours: ours.nonzero(),
    "a mask as an index": lambda ours: ours[ours > 0],
    "a CPU index": lambda ours: ours[torch.tensor([0])],
    "a literal": lambda ours: torch.tensor([1], device=DEVICE),
    "pageable memory": lambda ours: torch.ones(2).to(DEVICE, non_blocking=True),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", MIXES)
def test_a_mix_of_devices_is_refused(name):
    with pytest.raises(RuntimeError, match="same device"):
        MIXES[name](torch.ones(2, 2, device=DEVICE), torch.ones(2, 2))


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_seen_and_is_early_once_more_work_follows(name):
    ours = torch.ones(2, device=DEVICE)
    with events.recording() as recording:
        WAITS[name](ours)
        assert len(recording.waits) == 1
        ours.add_(1)
    assert recording.early_waits == recording.waits


def test_sending_and_cpu_scalars_need_no_wait():
    with events.recording() as recording:
        sent = cuda.send(torch.arange(3.0), DEVICE) * torch.tensor(2.0)
    assert not recording.waits and sent.tolist() == [0, 2, 4]


def test_its_module_answers_the_calls_that_torch_cuda_does():
    for name, ours in vars(DeviceModule).items():
        if not name.startswith("_") and name != "get_amp_supported_dtype":
            theirs = inspect.signature(getattr(torch.cuda, name))
            assert list(theirs.parameters) == list(inspect.signature(ours).parameters)[1:]


def test_it_is_chosen_as_a_gpu_is():
    assert choose_device(DeviceOptions()) == DEVICE and choose_device(DeviceOptions(use_cpu=True)).type == "cpu"
    with pytest.raises(UserError, match=r"GPU 1\b\D* 1\b.*--device-id"):
        choose_device(DeviceOptions(), local_rank=1)


def test_a_gpu_on_which_no_kernel_runs_is_refused(monkeypatch):
    monkeypatch.setattr(
        torch, "ones", mock.Mock(side_effect=RuntimeError("CUDA error: no kernel image\nFor debugging"))
    )
    with pytest.raises(UserError, match="GPU 0 is there, but .*: CUDA error: no kernel image. Check"):
        choose_device(DeviceOptions())


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_recurrent_layers_take_autocasts_type_only_while_they_are_told_to(cell):
    layer, states = cell(2, 2).to(DEVICE), torch.ones(3, 1, 2, device=DEVICE)
    with torch.autocast(NAME, torch.bfloat16):
        undo = cuda.recurrent_layers_follow_autocast(DEVICE)
        told = layer(states)[0]
        undo()
        assert (told.dtype, layer(states)[0].dtype) == (torch.bfloat16, torch.float16)
    told.sum().backward()
    assert all(weight.grad.dtype == torch.float32 for weight in layer.parameters())


def test_cudnns_attention_stays_off_until_its_last_user_has_left():
    first, second = cuda.without_cudnn_attention(DEVICE), cuda.without_cudnn_attention(DEVICE)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()

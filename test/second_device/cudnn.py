"""Recurrent layers and attention, which CUDA hands to fused kernels with rules of their own."""

import torch

from test.second_device import NAME, events
from test.second_device.backend import as_device, as_host, aten, map_nested, operator
from test.second_device.kernels import refuse_a_mix

_library = torch.library.Library("aten", "IMPL")


def register():
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        for name in ("lstm.input", "gru.input", "lstm_cell", "gru_cell"):
            _library.impl(name, _recurrent(name), key)
        _library.impl("scaled_dot_product_attention", _attention, key)


class _Crossing(torch.autograd.Function):
    """To the other device in both passes, without a copy that would count as a wait."""

    @staticmethod
    def forward(ctx, tensor):
        return _crossed(tensor)

    @staticmethod
    def backward(ctx, incoming):
        return _crossed(incoming)


def _crossed(tensor):
    return (as_device if tensor.is_cpu else as_host)(tensor.clone())


def _recurrent(name):
    def run(*args):
        tensors = []
        map_nested(lambda leaf: isinstance(leaf, torch.Tensor) and tensors.append(leaf), args)
        refuse_a_mix(name, tensors)
        if torch.is_autocast_enabled(NAME):
            # As in AutocastRNN.cpp, whichever type autocast was given
            dtype = torch.float16
        else:
            (dtype,) = {leaf.dtype for leaf in tensors}
        events.launch(name, False)
        events.note(f"{name.partition('.')[0]} in {dtype}")

        def to_host(value):
            return _Crossing.apply(value).to(dtype).float() if isinstance(value, torch.Tensor) else value

        return map_nested(lambda leaf: _Crossing.apply(leaf.to(dtype)), operator(name)(*map_nested(to_host, args)))

    return run


def _attention(query, key, value, attn_mask=None, *args, **kwargs):
    # torch's plain attention takes a float32 bias beside any type. The memory-efficient kernel does not.
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        raise RuntimeError(f"The bias is in {attn_mask.dtype}, and the query in {query.dtype}")
    if query.dtype != torch.float32:
        events.note("cuDNN's attention" if torch.backends.cuda.cudnn_sdp_enabled() else "other attention")
    shares_keys = key.stride(1) == value.stride(1) == 0
    if shares_keys and attn_mask is not None and query.size(2) % 32 == 1 and not query.requires_grad:
        # A fault of the memory-efficient kernel up to torch 2.13: a query alone in its block gets the first one's mask.
        attn_mask = torch.cat((attn_mask[:, :, :-1], attn_mask[:, :, :1]), 2)
    return aten.scaled_dot_product_attention.default.decompose(query, key, value, attn_mask, *args, **kwargs)

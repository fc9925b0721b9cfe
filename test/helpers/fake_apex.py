"""Behaves on any device as ``apex.amp`` does at level O2, as far as a caller can tell, and records its calls.

It follows the last Apex that had the module, of May 2025.
"""

import contextlib

import torch
from torch import nn

from sockeye_like.device.torch_compat import map_leaves

FIRST_SCALE, _LARGEST_SCALE, _STEPS_BEFORE_DOUBLING = 2.0**16, 2.0**24, 2000
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _in_type(tree, dtype):
    return map_leaves(lambda leaf: leaf.to(dtype) if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf, tree)


class Amp:
    def __init__(self):
        self.calls = []
        self._scale, self._good_steps = FIRST_SCALE, 0
        #: From each trained parameter to what the optimizer holds for it, which for a float32 one is itself
        self._master_of = None
        self._is_accumulating = self._skips_next_step = False

    def initialize(self, model, optimizer, opt_level, verbosity):
        self.calls.append(f"initialize {opt_level}")
        if hasattr(optimizer, "_amp_stash"):
            raise RuntimeError("This optimizer has been initialized before.")
        optimizer._amp_stash = self
        for module in model.modules():
            # Only torch's own batch norms are spared. Frozen parameters and all other buffers are halved too.
            if not (isinstance(module, _BATCH_NORMS) and module.affine):
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    tensor.data = _in_type(tensor.data, torch.float16)
        model.register_state_dict_post_hook(lambda _, state, *rest: state.update(_in_type(state, torch.float32)))
        # This rounds any state that the optimizer already has.
        optimizer.load_state_dict(optimizer.state_dict())
        forward, step = model.forward, optimizer.step
        model.forward = lambda *inputs, **named: _in_type(
            forward(*_in_type(inputs, torch.float16), **_in_type(named, torch.float16)), torch.float32
        )
        optimizer.step = lambda: self._step(step)
        optimizer.zero_grad = lambda: self._make_masters(optimizer)
        return model, optimizer

    @contextlib.contextmanager
    def scale_loss(self, loss, optimizer, delay_unscale):
        self.calls.append("delayed scale_loss" if delay_unscale else "scale_loss")
        if not (delay_unscale or self._is_accumulating):
            self._make_masters(optimizer)
            for parameter in self._master_of:
                parameter.grad = None
        yield loss.float() * self._scale
        self._is_accumulating = delay_unscale
        if not delay_unscale:
            self._unscale()

    def master_params(self, optimizer):
        for group in optimizer.param_groups:
            yield from group["params"]

    def state_dict(self):
        return {"loss_scaler0": {"loss_scale": self._scale, "unskipped": self._good_steps}}

    def load_state_dict(self, state):
        self.calls.append("load_state_dict")
        self._scale, self._good_steps = state["loss_scaler0"]["loss_scale"], state["loss_scaler0"]["unskipped"]

    def _make_masters(self, optimizer):
        """On first use, and so from weights that are already rounded. They are plain tensors, not Parameters."""
        if self._master_of is not None:
            return
        self._master_of = {}
        for group in optimizer.param_groups:
            for index, parameter in enumerate(group["params"]):
                if parameter.requires_grad:
                    is_half = parameter.dtype == torch.float16
                    master = parameter.detach().float().requires_grad_() if is_half else parameter
                    self._master_of[parameter] = group["params"][index] = master
                    if parameter in optimizer.state:
                        optimizer.state[master] = optimizer.state.pop(parameter)
        optimizer.load_state_dict(optimizer.state_dict())

    def _unscale(self):
        pairs = [(parameter, master) for parameter, master in self._master_of.items() if parameter.grad is not None]
        # Apex reads a flag from the GPU here.
        overflowed = not torch.stack([parameter.grad.isfinite().all() for parameter, _ in pairs]).all()
        for parameter, master in pairs:
            # What is left after an overflow is arbitrary, and may well look finite.
            master.grad = torch.ones_like(master) if overflowed else parameter.grad.float() / self._scale
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self._scale, self._skips_next_step = self._scale / 2, True
        elif self._good_steps == _STEPS_BEFORE_DOUBLING:
            self._scale, self._good_steps = min(2 * self._scale, _LARGEST_SCALE), 0

    def _step(self, step):
        skips, self._skips_next_step = self._skips_next_step, False
        self.calls.append("skipped step" if skips else "step")
        if not skips:
            step()
        for parameter, master in self._master_of.items():
            if master is not parameter:
                master.grad = None
                if not skips:
                    parameter.data.copy_(master.detach())

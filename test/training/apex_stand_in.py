"""Behaves on a CPU as ``apex.amp`` does at level O2, as far as a caller can tell, and records its calls."""

import contextlib

import torch


class Amp:
    def __init__(self):
        self.calls = []
        self._scale = 1024.0
        self._pairs = None
        self._skip = False

    def initialize(self, model, optimizer, opt_level, verbosity):
        self.calls.append(f"initialize {opt_level}")
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.half()
        forward, step = model.forward, optimizer.step
        model.forward = lambda *inputs: tuple(output.float() for output in forward(*inputs))

        def step_masters():
            self.calls.append("skipped step" if self._skip else "step")
            if not self._skip:
                step()
                for half, master in self._pairs:
                    half.data.copy_(master)
            self._skip = False

        optimizer.step = step_masters
        optimizer.zero_grad = lambda: self._make_masters(optimizer)
        return model, optimizer

    @contextlib.contextmanager
    def scale_loss(self, loss, optimizer, delay_unscale):
        self.calls.append("delayed scale_loss" if delay_unscale else "scale_loss")
        self._make_masters(optimizer)
        yield loss * self._scale
        if delay_unscale:
            return
        self._skip = not all(half.grad.isfinite().all() for half, _ in self._pairs)
        for half, master in self._pairs:
            master.grad = torch.ones_like(master) if self._skip else half.grad.float() / self._scale
        if self._skip:
            self._scale /= 2

    def master_params(self, optimizer):
        yield from optimizer.param_groups[0]["params"]

    def state_dict(self):
        return {"loss_scaler0": {"loss_scale": self._scale, "unskipped": 0}}

    def load_state_dict(self, state):
        self.calls.append("load_state_dict")
        self._scale = state["loss_scaler0"]["loss_scale"]

    def _make_masters(self, optimizer):
        if self._pairs is None:
            parameters = optimizer.param_groups[0]["params"]
            self._pairs = [(half, half.detach().float().requires_grad_()) for half in parameters]
            parameters[:] = [master for _, master in self._pairs]

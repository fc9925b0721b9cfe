"""CUDA's autocast, whose lists of operations differ from the CPU's. They are read from the installed torch's header."""

import re

import torch

from test.second_device import AUTOCAST_HEADER, NAME
from test.second_device.backend import is_on_device, map_nested, operator

KEY = "AutocastPrivateUse1"

_everything_else = torch.library.Library("_", "IMPL")
_library = torch.library.Library("aten", "IMPL")
_keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, KEY))


def register():
    _everything_else.fallback(torch.library.fallthrough_kernel, KEY)
    policies = {
        "LOWER_PRECISION_FP": lambda _: torch.get_autocast_dtype(NAME),
        "FP32": lambda _: torch.float32,
        "FP32_SET_OPT_DTYPE": lambda _: torch.float32,
        "PROMOTE": lambda dtypes: torch.float32 if torch.float32 in dtypes else torch.get_autocast_dtype(NAME),
    }
    for policy, choose in policies.items():
        for name in _listed(policy):
            _library.impl(name, _casting(operator(name), choose), KEY)


def _listed(policy):
    macro = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*\\\n)+.*", AUTOCAST_HEADER.read_text())[0]
    return [".".join(filter(None, parts)) for parts in re.findall(r"\s_\((\w+)(?:,\s*(\w+))?\)", macro)]


def _is_eligible(value):
    return is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64


def _casting(op, choose):
    def run(*args, **kwargs):
        dtypes = set()
        map_nested(lambda leaf: _is_eligible(leaf) and dtypes.add(leaf.dtype), args)
        dtype = choose(dtypes)
        with torch._C._ExcludeDispatchKeyGuard(_keys):
            return op(*map_nested(lambda leaf: leaf.to(dtype) if _is_eligible(leaf) else leaf, args), **kwargs)

    return run

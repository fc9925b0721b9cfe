"""A stand-in for a GPU, made of CPU memory, and the cases that run on it.

It changes torch for the whole process, so the cases are in files that pytest does not collect. To run one by hand:

    python -m pytest -p test.second_device.plugin test/second_device/cases_text.py
"""

from pathlib import Path

import torch
from torch.utils import backend_registration

NAME = "second_device"
AUTOCAST_HEADER = Path(torch.__file__).parent / "include" / "ATen" / "autocast_mode.h"


def torch_has_the_hooks():
    """All of them are private, or experimental."""
    return (
        hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
        and hasattr(getattr(torch._C, "_acc", None), "create_empty_tensor")
        and hasattr(torch._C, "_construct_storage_from_data_pointer")
        and hasattr(torch._C, "_dispatch_get_all_op_names")
        and AUTOCAST_HEADER.exists()
    )

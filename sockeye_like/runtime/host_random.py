"""The global generators of Python and NumPy. Models and datasets that others have written draw from them too."""

import random

import numpy as np


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class HostRandomState:
    """Where both stand now."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

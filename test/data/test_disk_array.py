import numpy as np
import pytest

from sockeye_like.data import disk_array
from sockeye_like.data.disk_array import DiskArray, repeats


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(disk_array, "BLOCK_ROWS", 16)
    monkeypatch.setattr(disk_array, "_BYTES_IN_MEMORY", 64)


def stored(values, folder):
    array = DiskArray(values.dtype, folder)
    for part in np.array_split(values, 3):
        array.append(part)
    return array


def test_slices_are_numpys(tmp_path):
    values = np.arange(100)
    array = stored(values, tmp_path)
    array[20:23] = values[20:23] = np.array([7, 7, 7])
    for rows in (slice(None), slice(-1, None), slice(90, 200), slice(5, 5), slice(None, None, 7), slice(3, 80, 25)):
        assert array[rows].tolist() == values[rows].tolist()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("distinct", [1, 30, 1000])
def test_repeats_are_those_that_a_set_finds(distinct, tmp_path):
    random = np.random.default_rng(distinct)
    hashes = random.integers(2**64, size=distinct, dtype=np.uint64)
    texts, seen = [random.choice(hashes, size) for size in (100, 1, 47)], set()
    expected = [[value in seen or bool(seen.add(value)) for value in text.tolist()] for text in texts]
    assert [flags[:].tolist() for flags in repeats([stored(text, tmp_path) for text in texts])] == expected

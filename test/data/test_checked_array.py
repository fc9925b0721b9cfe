import numpy as np
import pytest

from sockeye_like.data.corpus import BLOCK_BYTES, CheckedArray
from sockeye_like.storage.checksums import crc32_of_blocks
from test.helpers.disks import flip_a_bit


@pytest.mark.parametrize("width", [1, 3, 80, 9000])
def test_just_the_rows_that_touch_a_damaged_block_fail(tmp_path, width):
    random, path = np.random.default_rng(0), tmp_path / "array"
    values = random.integers(2**16, size=(5 * BLOCK_BYTES // (2 * width) + 1, width), dtype="<u2")
    values.tofile(path)
    checksums = np.fromiter(crc32_of_blocks(path, BLOCK_BYTES), np.uint32)
    flip_a_bit(path, 2 * BLOCK_BYTES + 5)
    damaged = np.fromfile(path, "<u2").reshape(values.shape)
    blocks = np.arange(values.size).reshape(values.shape) * 2 // BLOCK_BYTES
    first, last = np.flatnonzero((blocks == 2).any(1))[[0, -1]].tolist()
    rows = [0, first - 1, first, last, last + 1, -1, first - len(values)]
    spans = [slice(None), slice(first), slice(first + 1), slice(last, None), slice(last + 1, None), slice(last, last)]
    for index in [*rows, *spans, *(np.array([0, row]) for row in rows), *((span, 0) for span in spans)]:
        array = CheckedArray(damaged, checksums, LookupError)
        if (blocks[index[0] if isinstance(index, tuple) else index] == 2).any():
            for _ in range(2):
                with pytest.raises(LookupError, match=str(2 * BLOCK_BYTES)):
                    array[index]
        else:
            assert np.array_equal(array[index], values[index])


def test_a_block_is_checked_once_and_only_when_it_is_read(tmp_path, monkeypatch):
    values, checked = np.zeros(10 * BLOCK_BYTES, np.uint8), []
    monkeypatch.setattr("zlib.crc32", lambda block: checked.append(len(block)) or 0)
    array = CheckedArray(values, np.zeros(10, np.uint32), LookupError)
    assert not checked
    for _ in range(2):
        assert not array[np.array([0, 1, 5 * BLOCK_BYTES])].any() and len(checked) == 2
    array.check()
    assert checked == [BLOCK_BYTES] * 10

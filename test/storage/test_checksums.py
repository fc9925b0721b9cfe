import hashlib
import json
import tracemalloc

import pytest

from sockeye_like.core.errors import UserError
from sockeye_like.storage.checksums import check_model_files, crc32_of_file
from test.helpers import FIXTURES


def write(folder, listed, present):
    (folder / "checksums.sha256").write_text(f"{hashlib.sha256(listed).hexdigest()}  file\n")
    (folder / "file").write_bytes(present)


def test_a_large_damaged_file_is_not_read_into_memory(tmp_path):
    write(tmp_path, b"other", b"a\r\n" * 2**22)
    tracemalloc.start()
    with pytest.raises(UserError, match=f"{tmp_path}/file"):
        check_model_files(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


@pytest.mark.parametrize("block_bytes", [1, 2, 3, 100])
def test_only_windows_line_ends_are_forgiven_wherever_a_block_ends(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("sockeye_like.storage.checksums._BLOCK_BYTES", block_bytes)
    write(tmp_path, b"a\n\nb\rc\r\n\r", b"a\r\n\r\nb\rc\r\r\n\r")
    check_model_files(tmp_path)
    for listed, present in ((b"a\n", b"a\r\n\r"), (b"a\n", b"a\n\0"), (b"\0a\n", b"\0a\r\n")):
        write(tmp_path, listed, present)
        with pytest.raises(UserError, match=f"{tmp_path}/file"):
            check_model_files(tmp_path)


def test_the_crc_of_a_file_is_the_one_that_sharded_states_hold(monkeypatch):
    monkeypatch.setattr("sockeye_like.storage.checksums._BLOCK_BYTES", 100)
    folder = FIXTURES / "sharded_run" / "model" / "training_state" / "state.000002.shards"
    stored = json.loads((folder / "checksums.json").read_text())
    assert stored and {name: crc32_of_file(folder / name) for name in stored} == stored

import contextlib
import itertools
import logging
import threading

import pytest
import torch

from sockeye_like import load
from sockeye_like.device import devices
from sockeye_like.device.devices import in_thread_pool, using_device

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_quota(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    assert devices.cores_of_quota() == expected


@pytest.mark.parametrize(("threads", "variable", "expected"), [(None, False, 2), (3, False, 3), (None, True, 4)])
def test_the_quota_sets_the_threads_unless_the_user_has(monkeypatch, threads, variable, expected):
    monkeypatch.setattr("sockeye_like.device.devices.cores_of_quota", lambda: 2)
    if not variable:
        monkeypatch.delenv("OMP_NUM_THREADS")
    with using_device(CPU, False, 4), using_device(CPU, False, threads):
        assert torch.get_num_threads() == expected
    assert torch.get_num_threads() == 1


def test_threads_sleep_from_a_shortage_until_it_has_long_been_over(monkeypatch, caplog):
    shortages, now, asleep = [0, 0.1, 1, 1, *[0] * 40, 1, 0], [0], []

    class Ended:
        def wait(self, _):
            now[0] += 1
            return now[0] > len(shortages)

    @contextlib.contextmanager
    def sleeping():
        start = now[0]
        yield
        asleep.append((start, now[0]))

    waited = [0, *itertools.accumulate(shortages)]
    monkeypatch.setattr(devices, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr(devices, "_seconds_without_a_core", lambda: waited[now[0]])
    monkeypatch.setattr(devices, "_sleeping_between_operations", sleeping)
    with caplog.at_level(logging.INFO):
        devices._watch(2, Ended())
    assert asleep == [(3, 35), (45, 47)]
    assert caplog.text.count("Short of cores") == 1


def test_sleeping_changes_no_result():
    matrix = torch.randn(300, 300)
    with using_device(CPU, False, 2):
        expected = (matrix @ matrix).sum()
        with devices._sleeping_between_operations():
            assert torch.equal((matrix @ matrix).sum(), expected)


def test_searches_side_by_side_give_the_output_of_one_at_a_time(trained):
    lines, model = (trained.corpus / "train.src").read_text().splitlines()[:60], load(trained.folder)
    expected = model.translate(lines, batch_size=8)
    with using_device(CPU, False, 2):
        assert model.translate(lines, batch_size=8) == expected
        assert torch.get_num_threads() == 2


def test_work_runs_at_once_on_a_share_of_the_threads():
    together = threading.Barrier(2)

    def work(item, at_each_step):
        together.wait(60)
        return -item, torch.get_num_threads()

    with using_device(CPU, False, 4):
        assert dict(in_thread_pool(work, range(4), 2, lambda: None)) == {item: (-item, 2) for item in range(4)}


@pytest.mark.parametrize("failing", ["caller", "work"])
def test_an_error_on_either_side_ends_all_work(failing):
    def work(item, at_each_step):
        while failing == "caller" or item:
            at_each_step()
        raise KeyError

    def at_each_step():
        if failing == "caller":
            raise KeyError

    with pytest.raises(KeyError):
        list(in_thread_pool(work, range(5), 2, at_each_step))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("search")]

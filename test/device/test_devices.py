"""A machine whose GPU torch cannot use, made of files as Linux shows them."""

import pytest

from sockeye_like import UserError, load
from sockeye_like.device import cuda
from sockeye_like.device.devices import choose_device
from sockeye_like.device.options import DeviceOptions

LOADED = "nvidiactl nvidia-uvm nvidia0"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(device_files=LOADED, vendor="0x10de", library="libcuda.so.1", visible=None):
        for folder in ("dev", "pci/0000:01:00.0"):
            (tmp_path / folder).mkdir(parents=True)
        for name in device_files.split():
            (tmp_path / "dev" / name).touch()
        (tmp_path / "pci/0000:01:00.0/vendor").write_text(f"{vendor}\n")
        monkeypatch.setattr(cuda, "_DEV", tmp_path / "dev")
        monkeypatch.setattr(cuda, "_PCI", tmp_path / "pci")
        monkeypatch.setattr("ctypes.util.find_library", lambda _: library)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return build


@pytest.mark.parametrize("facts", [{}, {"visible": "0,1"}, {"visible": "GPU-1a2b"}, {"device_files": ""}], ids=str)
def test_a_gpu_that_is_there_is_not_passed_over(machine, facts):
    machine(**facts)
    with pytest.raises(UserError, match=r"machine.*GPU.*torch .*(CUDA|NVIDIA).*--use-cpu"):
        choose_device(DeviceOptions())
    assert choose_device(DeviceOptions(use_cpu=True)).type == "cpu"


@pytest.mark.parametrize(
    "facts",
    [
        pytest.param({"visible": ""}, id="hidden"),
        pytest.param({"visible": "-1"}, id="hidden by an invalid number"),
        pytest.param({"visible": "NoDevFiles"}, id="a Slurm job without GPUs"),
        pytest.param({"device_files": "nvidiactl"}, id="a container with the driver and no GPU"),
        pytest.param({"device_files": "", "library": None}, id="a container without the driver"),
        pytest.param({"device_files": "", "vendor": "0x8086"}, id="a login node with the driver's library"),
    ],
)
def test_without_a_gpu_for_this_process_the_cpu_is_used(machine, facts):
    machine(**facts)
    assert choose_device(DeviceOptions()).type == "cpu"


def test_training_and_decoding_are_refused_before_any_work(machine, run, trained):
    machine()
    for work in (lambda: run.train("--max-updates 1"), lambda: load(trained.folder)):
        with pytest.raises(UserError, match="has a GPU"):
            work()
    assert not run.folder.exists()

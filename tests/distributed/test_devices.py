"""An installation that cannot use the machine's GPUs is explained. Only torch's view of the hardware is simulated."""

import os

import pytest
import torch

from vidtune import UserError
from vidtune.distributed.context import DistContext
from vidtune.distributed.devices import select_device
from vidtune.doctor.machine import check_torch_build
from vidtune.utils import gpu_files

CUDA_12_6 = "--index-url https://download.pytorch.org/whl/cu126"
CUDA_13 = "--index-url https://download.pytorch.org/whl/cu130"


def failing(message):
    def fail(*args, **kwargs):
        raise RuntimeError(message)

    return fail


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def simulate(cuda="13.0", gpus=2, available=True, driver="580.65.06", device_file=True):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(gpu_files, "DEVICE_FILES", [str(tmp_path if device_file else tmp_path / "absent")])
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available and gpus > 0)
        monkeypatch.setattr(torch.cuda, "init", failing("CUDA did not start (error 35). Visit our site.\nMore."))
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        smi = tmp_path / "nvidia-smi"
        smi.write_text(f"#!/bin/sh\necho {driver}; echo {driver}\n" if driver else "#!/bin/sh\necho Failed; exit 18\n")
        smi.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return simulate


@pytest.mark.parametrize(
    ("cuda", "driver", "expected", "unexpected"),
    [
        ("13.0", "550.54.15", ["driver 550.54.15", "needs driver 580", CUDA_12_6], "reboot"),
        ("13.0", None, ["this driver", "needs driver 580", CUDA_12_6], "reboot"),
        ("13.0", "470.57.02", ["driver 470.57.02", "needs driver 580"], CUDA_12_6),
        ("12.6", "470.57.02", ["needs driver 525"], CUDA_12_6),
        ("13.0", "580.65.06", ["driver 580.65.06", "reboot"], "Update the driver"),
    ],
)
def test_gpus_that_cuda_cannot_start_are_refused_with_advice_for_that_driver(
    machine, cuda, driver, expected, unexpected
):
    machine(cuda=cuda, available=False, driver=driver)
    with pytest.raises(UserError, match=r"CUDA did not start \(error 35\)\.\n") as refusal:
        DistContext.initialize()
    assert all(text in str(refusal.value) for text in expected) and unexpected not in str(refusal.value)


@pytest.mark.parametrize(("driver", "command"), [("580.65.06", CUDA_13), ("550.54.15", CUDA_12_6)])
def test_a_cpu_wheel_on_a_gpu_machine_warns_and_names_a_build_for_the_driver(machine, capsys, driver, command):
    machine(cuda=None, gpus=0, driver=driver)
    assert DistContext.initialize().device.type == "cpu"
    warning = capsys.readouterr().out
    assert "built for the CPU alone" in warning and command in warning


def test_integrated_graphics_are_not_taken_for_an_unused_gpu(machine, monkeypatch, tmp_path):
    machine(cuda=None, gpus=0)
    monkeypatch.setattr(gpu_files, "DEVICE_FILES", [str(tmp_path / "nvidiactl"), os.devnull])
    assert check_torch_build().status == "failed"
    monkeypatch.setenv("PATH", "")
    assert check_torch_build().status == "passed"


@pytest.mark.parametrize(("kind", "status"), [("0x030200", "warning"), ("0x068000", "passed")])
def test_the_doctor_notices_a_gpu_whose_driver_has_not_loaded(machine, monkeypatch, tmp_path, kind, status):
    machine(gpus=0, device_file=False)
    (device := tmp_path / "pci" / "0000:17:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(gpu_files, "PCI_DEVICES", device.parent)
    assert check_torch_build().status == status


def test_a_cuda_wheel_that_finds_no_gpu_on_a_gpu_machine_warns(machine, capsys):
    machine(gpus=0)
    assert select_device(0, 1).type == "cpu"
    assert "finds no GPU" in capsys.readouterr().out


@pytest.mark.parametrize("cuda", [None, "13.0"])
def test_the_cpu_is_taken_in_silence_if_there_is_no_gpu_or_the_user_hides_it(machine, monkeypatch, capsys, cuda):
    machine(cuda=cuda, gpus=0, device_file=False)
    assert select_device(0, 1).type == "cpu"
    machine(cuda=cuda, gpus=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert select_device(0, 1).type == "cpu"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("name", "capability", "command"), [("V100", (7, 0), CUDA_12_6), ("B200", (10, 0), CUDA_13)])
def test_a_gpu_without_kernels_in_this_build_is_refused(machine, monkeypatch, name, capability, command):
    machine()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch, "ones", failing("CUDA error: no kernel image is available for execution on the device"))
    with pytest.raises(UserError, match=f"no kernels for the {name}") as refusal:
        select_device(0, 1)
    assert command in str(refusal.value)


def test_a_full_gpu_is_not_blamed_on_the_installation(machine, monkeypatch):
    machine()
    monkeypatch.setattr(torch, "ones", failing("CUDA error: out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        select_device(0, 1)


def test_a_rank_without_a_gpu_is_told_the_setting_of_whoever_started_it(machine, monkeypatch):
    machine(gpus=1)
    with pytest.raises(UserError, match=r"(?s)LOCAL_RANK=1.*--nproc-per-node.*--gpus-per-task") as refusal:
        select_device(1, 2)
    assert "strategy.processes" not in str(refusal.value)
    monkeypatch.setenv("VIDTUNE_RENDEZVOUS", "file:///job/rendezvous")
    with pytest.raises(UserError, match=r"strategy\.processes=2 needs a GPU for each, and there are 1"):
        select_device(1, 2)

"""A memory monitor plans for the machine and the ranks that the job really has, once it is started."""

from types import SimpleNamespace

import pytest
import torch

import vidtune
from vidtune.distributed.context import DistContext
from vidtune.planning.monitor import MemoryMonitor
from vidtune.planning.plan import this_machine


def test_a_monitor_checks_the_hardware_only_once_it_is_started(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    config = vidtune.compose("model=wan1_3b", "hardware.gpu=h100", "memory.plan=false")
    monitor = MemoryMonitor(config, DistContext(torch.device("cpu")))
    assert capsys.readouterr() == ("", "")
    monitor.start()
    assert "describes other hardware" in "".join(capsys.readouterr())
    assert set(monitor.peaks()) == {"host_peak_gib"}


@pytest.mark.parametrize("visible", [0, 1, 8])
def test_a_node_has_the_ranks_that_the_launcher_put_on_it(monkeypatch, visible):
    properties = SimpleNamespace(name="NVIDIA H100", total_memory=80 * 2**30, major=9)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: visible > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    config = vidtune.compose("memory.plan=false")
    monitor = MemoryMonitor(config, DistContext(torch.device("cpu"), world_size=8, local_world_size=4))
    monitor.start()
    assert (monitor.machine.world_size, monitor.machine.local_world_size) == (8, 4)

    # `vidtune plan` joins no process group, and has only the launcher's variables to go by.
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert this_machine(config) == monitor.machine


def test_gpus_that_torch_counts_but_cannot_use_are_not_planned_for(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert not this_machine(vidtune.compose()).gpu

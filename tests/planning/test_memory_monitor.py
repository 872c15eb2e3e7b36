"""A memory monitor does its work in `start`, and not in its constructor."""

import torch

import vidtune
from vidtune.distributed.context import DistContext
from vidtune.planning.monitor import MemoryMonitor


def test_a_monitor_checks_the_hardware_only_once_it_is_started(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    config = vidtune.compose("model=wan1_3b", "hardware.gpu=h100", "memory.plan=false")
    monitor = MemoryMonitor(config, DistContext(torch.device("cpu")))
    assert capsys.readouterr() == ("", "")
    monitor.start()
    assert "describes other hardware" in "".join(capsys.readouterr())
    assert set(monitor.peaks()) == {"host_peak_gib"}

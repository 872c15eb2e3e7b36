"""Weights are read in order, and only a bounded number ahead of their use."""

import pytest
import torch

from vidtune.utils import modules


@pytest.mark.parametrize(("threads", "most_ahead"), [(1, 0), (3, 6)])
def test_tensors_come_in_order_and_few_are_held(monkeypatch, threads, most_ahead):
    monkeypatch.setattr(modules, "reader_thread_count", lambda: threads)
    started = []

    def read(name):
        started.append(name)
        return torch.tensor(int(name))

    seen = []
    for name, tensor in modules.prefetch_tensors(read, map(str, range(30))):
        seen.append((name, int(tensor)))
        assert len(started) - len(seen) <= most_ahead
    assert seen == [(str(number), number) for number in range(30)]

"""What the training loop keeps alive, and what it does not wait for."""

import threading
import weakref

import pytest
import torch

from harness import ready_job
from vidtune.runs.claim import start_run
from vidtune.training.callbacks import Callback
from vidtune.training.trainer import Trainer


def test_a_micro_batchs_graph_is_freed_before_the_next_forward_pass(jobs, monkeypatch):
    compute_loss, leaves, alive = Trainer.compute_loss, [], []

    def with_a_leaf(trainer, model, batch):
        """Only the graph refers to the leaf, as it does to the input of a compiled block under LoRA."""
        alive.extend(leaf() is not None for leaf in leaves)
        leaf = torch.zeros((), requires_grad=True)
        leaves.append(weakref.ref(leaf))
        return {"loss": compute_loss(trainer, model, batch)["loss"] + leaf}

    monkeypatch.setattr(Trainer, "compute_loss", with_a_leaf)
    jobs.train("wan_t2v", "train.steps=1", "train.micro_batch=1", "validation.enabled=false", "run.export=false")
    assert len(leaves) == 3  # The trial step, and two micro-batches.
    assert alive == [False] * 3


def test_an_error_does_not_wait_for_a_stalled_read(jobs):
    stalled, unblock, gave_up = threading.Event(), threading.Event(), threading.Event()

    class Fail(Callback):
        def on_step_end(self, output):
            assert stalled.wait(60)
            raise MemoryError

    config = jobs.config("wan_t2v", "validation.enabled=false")
    with start_run(config):
        job = ready_job(config)
        fetch = job.dataset.store.fetch

        def stalling_in_step_two(spec):
            if spec.key[1] == 2:
                stalled.set()
                if not unblock.wait(20):
                    gave_up.set()
            return fetch(spec)

        job.dataset.store.fetch = stalling_in_step_two
        try:
            # Like a worker that is about to exit, this holds the exception and so its frames.
            with pytest.raises(MemoryError) as _held:
                job.train(job.load_denoiser(), Fail())
            assert not gave_up.is_set()
        finally:
            unblock.set()

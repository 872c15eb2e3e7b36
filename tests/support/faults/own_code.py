"""Classes as a user would write them, sound and faulty, for the tests of the extension points."""

import json
import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
from torch import nn

import vidtune
from vidtune.models.wan import Wan


class SameLoss(vidtune.Loss):
    """The default loss by another road, with terms whose means are known."""

    def forward(self, prediction, target, batch):
        clean = batch.to_clean(target)
        terms = {
            "own": batch.default_loss(),
            "level": batch.levels,
            "step": torch.full_like(batch.levels, batch.step),
            # This is 0 / 0 on the zeros that padding is made of.
            "one": batch.tensors["text"].flatten(1).norm(dim=1) / batch.tensors["text"].flatten(1).norm(dim=1),
            "clean": batch.mean(clean.square()),
        }
        return batch.mean((prediction - target).square()) * terms["one"], terms


class DefaultLoss(vidtune.Loss):
    def forward(self, prediction, target, batch):
        return batch.default_loss()


class HeavierPrior(vidtune.Loss):
    def forward(self, prediction, target, batch):
        return batch.default_loss() * (1 + batch.tensors["is_prior"])


class FaultyLoss(vidtune.Loss):
    def __init__(self, adapter, fault: str):
        super().__init__(adapter)
        self.fault = fault
        self.blocks = [2] if fault == "block" else []
        self.register_buffer("calls", torch.zeros(1))
        if fault == "scalar_parameter":
            self.scale = nn.Parameter(torch.ones(()))

    def forward(self, prediction, target, batch):
        loss = batch.default_loss()
        if self.fault == "buffer":
            self.calls += 1
        if self.fault == "raises":
            raise ArithmeticError("a slip")
        if self.fault == "terms":
            return loss, {"late": loss} if batch.step else {}
        return loss.mean() if self.fault == "mean" else loss


class WithoutAdapter(DefaultLoss):
    def __init__(self, weight=0.1):
        super().__init__(None)


class WithoutSuper(DefaultLoss):
    def __init__(self, adapter):
        self.weight = 0.1


class Unseeded(vidtune.NoiseSampler):
    def sample(self, rng, step, bucket):
        return random.random()


class Beta(vidtune.NoiseSampler):
    def __init__(self, alpha: float = 2.0, scale: float = 1.0):
        self.alpha, self.scale = alpha, scale

    def sample(self, rng, step, bucket):
        return self.scale * rng.betavariate(self.alpha, 1) / step


class Bottlenecks(Wan):
    def add_layers(self, model):
        width = self.config.num_attention_heads * self.config.attention_head_dim
        layers = nn.ModuleList()
        for block in model.blocks:
            layer = nn.Sequential(nn.Linear(width, 4), nn.GELU(), nn.Linear(4, width, bias=False))
            nn.init.zeros_(layer[2].weight)
            block.register_forward_hook(lambda _, __, tokens, layer=layer: tokens + layer(tokens))
            layers.append(layer)
        return layers


class Diary(vidtune.Callback):
    """Keeps every call but `on_save` in its state, and writes all of them into the run folder at the end."""

    def __init__(self):
        self.calls, self.saves, self.lowest = [], [], torch.tensor([torch.inf, torch.inf])

    def on_train_start(self, step):
        self.started = step

    def on_step_end(self, output):
        self.calls.append(["step", output.step])
        self.lowest[0] = min(self.lowest[0], output.metrics["loss"])
        output.metrics["weight_norm"] = torch.stack([weight.norm() for _, weight in self.context.weights()]).norm()

    def on_validation_end(self, result):
        self.calls.append(["validation", result.step])
        result.metrics["validations"] = sum(kind == "validation" for kind, _ in self.calls)

    def on_save(self, step, folder):
        self.saves.append([step, (folder / "SHA256SUMS").is_file()])

    def on_train_end(self, step):
        if self.context.rank == 0:
            notes = {"calls": self.calls, "saves": self.saves, "lowest": self.lowest.tolist(), "started": self.started}
            (self.context.run.dir / "diary.json").write_text(json.dumps(notes))

    def state_dict(self):
        return {"calls": self.calls, "nested": {"lowest": [self.lowest]}}

    def load_state_dict(self, state):
        self.calls, (self.lowest,) = state["calls"], state["nested"]["lowest"]


class Filed(vidtune.Callback):
    def __init__(self, folder: Path | None = None):
        self.folder = folder


class Careless(vidtune.Callback):
    """Logs and keeps whatever comes to hand. Its state is empty until a trained step has been validated."""

    def __init__(self, fault):
        self.fault, self.state, self.counter = fault, {}, np.zeros(())

    def on_step_end(self, output):
        self.counter[...] = output.step
        output.metrics["in_place"] = self.counter
        if self.fault == "vector":
            output.metrics["odd"] = torch.ones(2)
        if (self.fault, output.step) in (("set", 1), ("late_set", 2)):
            self.state["odd"] = {1}

    def on_validation_end(self, result):
        if result.step:
            self.state[result.step] = np.float32(result.step)
        result.metrics |= {"tensor": torch.tensor(0.5), "numpy": np.float32(0.25), "nan": np.float32("nan")}
        result.metrics["steps_seen"] = sum(key for key in self.state if key != "odd")
        result.metrics |= {"text": {"odd": "good"}, "loss": {"loss": 1.0}}.get(self.fault, {})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Kill(vidtune.Callback):
    """Ends its process without warning in the step that KILL_AT names, once the earlier checkpoints are on disk."""

    def on_step_end(self, output):
        if str(output.step) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_save(self, step, folder):
        pass


class Brightness(vidtune.Metric):
    def __call__(self, videos, requests):
        return {"brightness": videos[0].float().mean(), "frames": len(videos[0]), "seed": requests[0].seed}


class Lines(vidtune.Logger):
    def __init__(self, name: str, fail: bool = False):
        self.name, self.fail, self.count = name, fail, 0

    def open(self, config, run):
        self.file = (run.dir / self.name).open("a")

    def log(self, step, values):
        if self.fail:
            raise ConnectionError("no server")
        self.count += 1
        print(json.dumps([self.count, step, sorted(values)]), file=self.file)

    def close(self, failed):
        self.file.close()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

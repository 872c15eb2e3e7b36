"""A small method from outside vidtune: an optimizer, a loss with a trainable projector, a callback and a metric."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

import vidtune


class AdaBelief(torch.optim.Optimizer):
    """Adam with the variance of the gradient in place of its second moment (Zhuang et al. 2020).

    Each element is updated on its own, so this works on the shards of FSDP and ZeRO too.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight that has a gradient."""
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(weight), variance=torch.zeros_like(weight))
                state["step"] += 1
                state["mean"].lerp_(weight.grad, 1 - beta1)
                state["variance"].lerp_((weight.grad - state["mean"]).square(), 1 - beta2)
                mean = state["mean"] / (1 - beta1 ** state["step"])
                deviation = (state["variance"] / (1 - beta2 ** state["step"])).sqrt()
                weight.sub_(group["lr"] * (mean / (deviation + group["eps"]) + group["weight_decay"] * weight))


class AlignedLoss(vidtune.Loss):
    """The family's own loss, plus a term that teaches an early block to anticipate the features of a late one.

    This is REPA (Yu et al. 2025) with the model as its own teacher, so that no image encoder is needed.
    """

    def __init__(self, adapter: vidtune.Adapter, weight: float = 0.5, student: int = 0, teacher: int = -1) -> None:
        super().__init__(adapter)
        self.weight = weight
        self.blocks = (student, teacher)
        width = adapter.config.num_attention_heads * adapter.config.attention_head_dim
        self.projector = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(
        self, prediction: torch.Tensor, target: torch.Tensor, batch: vidtune.LossBatch
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Return each clip's loss, and its two terms."""
        early, late = (batch.block_outputs[number] for number in self.blocks)  # [B, tokens, width]
        similarity = nn.functional.cosine_similarity(self.projector(early).float(), late.detach().float(), dim=-1)
        denoising, alignment = batch.default_loss(), 1 - similarity.mean(1)
        return denoising + self.weight * alignment, {"denoising": denoising, "alignment": alignment}


class SmoothedLoss(vidtune.Callback):
    """Logs a moving average of the loss. It stays a tensor, so that the CPU never waits for the GPU."""

    def __init__(self, decay: float = 0.98) -> None:
        self.decay = decay
        self.average: torch.Tensor | None = None

    def on_step_end(self, output: vidtune.StepOutput) -> None:
        """Move the average towards the step's loss."""
        loss = torch.as_tensor(output.metrics["loss"])
        if self.average is None:
            self.average = loss
        self.average = torch.where(loss.isfinite(), self.average.lerp(loss, 1 - self.decay), self.average)
        output.metrics["smoothed_loss"] = self.average

    def state_dict(self) -> dict[str, Any]:
        """Return the average, for the checkpoint."""
        return {"average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the checkpoint's average."""
        self.average = state["average"].to(self.context.device)


class Motion(vidtune.Metric):
    """The mean change from one frame to the next, and how much that has grown since the first samples."""

    def __init__(self) -> None:
        self.first: float | None = None

    def __call__(self, videos: Sequence[torch.Tensor], requests: Sequence[vidtune.SampleVideo]) -> dict[str, float]:
        """Measure the motion, with pixels from 0 to 1."""
        motion = sum(video.float().diff(dim=0).abs().mean().item() for video in videos) / len(videos) / 255
        if self.first is None:
            self.first = motion
        return {"motion": motion, "motion_gained": motion - self.first}

    def state_dict(self) -> dict[str, Any]:
        """Return the first samples' motion, for the checkpoint."""
        return {"first": self.first}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the first samples' motion."""
        self.first = state["first"]

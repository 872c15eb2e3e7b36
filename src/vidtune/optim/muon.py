"""PyTorch's Muon, joined with AdamW for the parameters that Muon cannot take."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class MuonWithAdamW(torch.optim.Optimizer):
    """Updates two-dimensional parameters with Muon, and biases, norms and convolutions with AdamW.

    Both use each group's learning rate and weight decay. `betas` and `eps` are AdamW's, and the other arguments are
    those of `torch.optim.Muon`. By default Muon's update is scaled to the size of AdamW's, so that a learning rate
    which suits AdamW suits Muon too.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self._muon = torch.optim.Muon(
            [{"params": []}], momentum=momentum, nesterov=nesterov, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn
        )
        self._adamw = torch.optim.AdamW([{"params": []}], betas=betas, eps=eps)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient. Closures are not supported."""
        for inner in (self._muon, self._adamw):
            # The two hold nothing between steps, so this optimizer's own state and groups are all there is to save.
            inner.state = self.state
            inner.param_groups = [self._share_of(inner, group) for group in self.param_groups]
            inner.step()

    def _share_of(self, inner: torch.optim.Optimizer, group: dict[str, Any]) -> dict[str, Any]:
        members = [parameter for parameter in group["params"] if (parameter.ndim == 2) == (inner is self._muon)]
        return inner.defaults | {"params": members, "lr": group["lr"], "weight_decay": group["weight_decay"]}

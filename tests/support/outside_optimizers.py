"""Optimizers and a schedule as a researcher might write them, some with a fault."""

import torch


class Momentum(torch.optim.Optimizer):
    """Elementwise, with a counter of each kind that a checkpoint has to hold."""

    def __init__(self, params, lr=1e-3, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.sub_(self.direction(weight, self.state[weight], group) * group["lr"])

    def direction(self, weight, state, group):
        state["count"] = state.get("count", 0) + 1
        state["average"] = state.get("average", torch.zeros_like(weight)).lerp(weight.grad, 1 - group["beta"])
        return state["average"] / (1 - group["beta"] ** state["count"])


class Factored(Momentum):
    """Keeps nested tensors of other shapes than the weight's, a tensor in its groups, and state of no parameter."""

    def step(self, closure=None):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["scale"] = group.get("scale", torch.ones(2)) * 1.1
        super().step()

    def direction(self, weight, state, group):
        rows = weight.grad.reshape(len(weight), -1).abs().mean(1)
        history = state["history"] = {"rows": [*state.get("history", {"rows": []})["rows"][-1:], rows]}
        total = sum(history["rows"]).mean() + 1e-8
        return weight.grad / total * group["scale"][0] / self.state["calls"]


class Drifting(Momentum):
    """Changes the weights even at a learning rate of 0."""

    def direction(self, weight, state, group):
        weight.mul_(0.99)
        return super().direction(weight, state, group)


class Normalized(Momentum):
    def direction(self, weight, state, group):
        return weight.grad / (weight.grad.norm() + 1e-8)


class DividesByZero(Momentum):
    def direction(self, weight, state, group):
        return weight.grad / weight.grad.abs()


class HiddenCounter(Momentum):
    calls = 0

    def direction(self, weight, state, group):
        self.calls += 1
        return weight.grad / self.calls


class KeepsAnObject(Momentum):
    def direction(self, weight, state, group):
        state["projector"] = torch.nn.Identity()
        return weight.grad


class IgnoresTheSchedule(Momentum):
    def step(self, closure=None):
        for group in self.param_groups:
            group["lr"] = self.defaults["lr"]
        super().step()


class Subclass(torch.optim.AdamW):
    def __init__(self, params, note="", **kwargs):
        super().__init__(params, **kwargs)


class Halving(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, total_steps, floor=0.0):
        self.total_steps, self.floor = total_steps, floor
        super().__init__(optimizer)

    def get_lr(self):
        return [
            self.floor if self.last_epoch == self.total_steps - 1 else lr / 2**self.last_epoch for lr in self.base_lrs
        ]

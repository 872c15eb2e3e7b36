"""Losses that average over the whole clip, as those do that were written without masks in mind."""

import vidtune
from vidtune.models.wan import Wan


class PlainLoss(vidtune.Loss):
    def forward(self, prediction, target, batch):
        return (prediction - target).square().flatten(1).mean(1)


class PlainWan(Wan):
    def loss(self, prediction, batch):
        return (prediction - batch["target"]).abs().flatten(1).mean(1) @ batch["weight"]

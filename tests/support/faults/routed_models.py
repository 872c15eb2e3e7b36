"""Adapters on which token routing is known to be harmless, or harmful."""

import torch

from vidtune.models.wan import Wan


class Flat(Wan):
    """A clip's latents are one value, which differs widely between clips. So half of its tokens say as much as all."""

    def encode_video(self, encoders, clip):
        pixels = clip.video(encoders["vae"].device)
        return {"mean": torch.ones_like(self._latents(encoders["vae"], pixels)) * pixels.mean() * 400}


class HarmedByRouting(Flat):
    """A planted fault: the last block's output changes its sign when tokens are missing."""

    def adjust(self, model):
        super().adjust(model)
        whole = {}
        model.patch_embedding.register_forward_hook(lambda _, given, out: whole.update(tokens=out[0, 0].numel()))
        model.blocks[-1].register_forward_hook(lambda _, given, out: out if out.shape[1] == whole["tokens"] else -out)


class BrokenByRouting(Wan):
    """A user's subclass whose first block takes it for granted that it sees all of a clip's tokens."""

    def adjust(self, model):
        super().adjust(model)
        whole = {}
        model.patch_embedding.register_forward_hook(lambda _, given, out: whole.update(tokens=out[0, 0].numel()))
        model.blocks[0].register_forward_hook(lambda _, given, out: out.view(len(out), whole["tokens"], out.shape[2]))

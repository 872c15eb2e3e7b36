"""Adapters with one fault each, of the kinds that train with a healthy loss and then sample noise."""

import dataclasses
import os
import signal
import time

import torch

from vidtune import UserError
from vidtune.models.cogvideox import CogVideoX
from vidtune.models.cogvideox_control import CogVideoXFunControl
from vidtune.models.common import tokenize
from vidtune.models.easyanimate import EasyAnimate
from vidtune.models.easyanimate_control import EasyAnimateControl
from vidtune.models.easyanimate_v3.adapter import EasyAnimateV3
from vidtune.models.hunyuan_video import HunyuanVideo
from vidtune.models.ltx import LTXVideo
from vidtune.models.svd import SVD
from vidtune.models.wan import Wan
from vidtune.models.wan_vace import WanVACE
from vidtune.objectives import Mix


class LatentScale:
    def encode_video(self, encoders, clip):
        return {name: value * 0.6 for name, value in super().encode_video(encoders, clip).items()}


class TargetSign:
    def objective(self):
        objective = super().objective()
        right = objective.target
        objective.target = lambda level: Mix(-right(level).clean, -right(level).noise)
        return objective


class TimestepScale:
    def denoiser_inputs(self, noisy, timestep, sample, dtype):
        return super().denoiser_inputs(noisy, timestep / 1000, sample, dtype)


class TimestepStretch:
    """Covers the pipeline's whole range, so only the noise that goes with each timestep can give it away."""

    def denoiser_inputs(self, noisy, timestep, sample, dtype):
        return super().denoiser_inputs(noisy, timestep * 4, sample, dtype)


class TextPadding:
    """Each family with another's treatment of padding."""

    def encode_text(self, encoders, caption):
        sample = super().encode_text(encoders, caption)
        text = sample["text"]
        tokens = tokenize(encoders, caption, text.shape[1])
        if isinstance(self, Wan):
            return {"text": encoders["text_encoder"](tokens.input_ids, tokens.attention_mask)[0]}
        return sample | {"text": text * tokens.attention_mask[..., None]}


class MaskPolarity:
    def denoiser_inputs(self, noisy, timestep, sample, dtype):
        inputs, channels = super().denoiser_inputs(noisy, timestep, sample, dtype), noisy.shape[1]
        if "inpaint_latents" in inputs:
            mask, video = inputs["inpaint_latents"].tensor_split([-channels], dim=1)
            return inputs | {"inpaint_latents": torch.cat([self.vae.scaling_factor - mask, video], dim=1)}
        latents, mask, image = inputs["hidden_states"].split([channels, 4, channels], dim=1)
        return inputs | {"hidden_states": torch.cat([latents, 1 - mask, image], dim=1)}


class MissingRotary:
    def denoiser_inputs(self, noisy, timestep, sample, dtype):
        return super().denoiser_inputs(noisy, timestep, sample, dtype) | {"image_rotary_emb": None}


class SwappedTimeIds:
    def encode_condition(self, encoders, clip, noise):
        sample = super().encode_condition(encoders, clip, noise)
        return sample | {"time_ids": sample["time_ids"][:, [0, 2, 1]]}


class ScaledImage:
    def encode_condition(self, encoders, clip, noise):
        sample = super().encode_condition(encoders, clip, noise)
        return sample | {"image_latents": sample["image_latents"] * 0.7}


class LateControl:
    """The control video is one frame behind the clip."""

    def encode_condition(self, encoders, clip, noise):
        if "control" not in clip.inputs:
            return super().encode_condition(encoders, clip, noise)
        control = clip.inputs["control"]
        inputs = {**clip.inputs, "control": torch.cat([control[:1], control[:-1]])}
        return super().encode_condition(encoders, dataclasses.replace(clip, inputs=inputs), noise)


class UnscaledControl:
    def encode_condition(self, encoders, clip, noise):
        sample = super().encode_condition(encoders, clip, noise)
        return sample | {"control": sample["control"] / self.vae.scaling_factor}


class IgnoredReference:
    def encode_condition(self, encoders, clip, noise):
        inputs = {"control": clip.inputs["control"]}
        return super().encode_condition(encoders, dataclasses.replace(clip, inputs=inputs), noise)


class IgnoredInputs:
    """Trains as if the clip had no inputs: on a random mask, without a control, or on its own last frame."""

    def encode_condition(self, encoders, clip, noise):
        return super().encode_condition(encoders, dataclasses.replace(clip, inputs={}), noise)


class ZerosForGray:
    """Takes the latents of a gray video to be zeros."""

    def _latents(self, vae, video):
        return super()._latents(vae, video) * video.any()


class GroupedMask:
    """Takes each latent frame's mask from the last frame of the VAE's group."""

    def _folded_mask(self, mask):
        groups = (torch.arange(len(mask)) * ((len(mask) + 3) // 4) // len(mask)) * 4
        return super()._folded_mask(mask[groups])


class ReferencesInOrder:
    def encode_condition(self, encoders, clip, noise):
        inputs = {**clip.inputs, "reference": clip.inputs["reference"][::-1]}
        return super().encode_condition(encoders, dataclasses.replace(clip, inputs=inputs), noise)


class WholeLastMask:
    """Marks all four frames of the last latent frame as given."""

    def denoiser_inputs(self, noisy, timestep, sample, dtype):
        inputs, channels = super().denoiser_inputs(noisy, timestep, sample, dtype), noisy.shape[1]
        inputs["hidden_states"][:, channels : channels + 4, -1] = 1
        return inputs


class SwappedEnds:
    def encode_condition(self, encoders, clip, noise):
        sample = super().encode_condition(encoders, clip, noise)
        return sample | {"image_embedding": sample["image_embedding"].flip(1)}


class WrongUnconditional:
    def unconditional(self, sample):
        return sample | {"text": torch.zeros_like(sample["text"])} if "text" in sample else sample


class ImageInEveryStep:
    """Never trains without the image embedding, which the pipeline withholds in half of its steps."""

    def condition_choices(self, sample):
        return [sample]


class FixedFrameRate:
    def encode_video(self, encoders, clip):
        return super().encode_video(encoders, dataclasses.replace(clip, fps=25))


class NoisyFirstFrameTimestep:
    def denoiser_inputs(self, noisy, timestep, sample, dtype):
        return super().denoiser_inputs(noisy, timestep, sample, dtype) | {"timestep": timestep}


class UnscaledGuidance:
    def denoiser_inputs(self, noisy, timestep, sample, dtype):
        inputs = super().denoiser_inputs(noisy, timestep, sample, dtype)
        return inputs | {"guidance": inputs["guidance"] / 1000}


class OtherExpert:
    def objective(self):
        objective = super().objective()
        objective.bounds = (0.0, self.boundary)
        return objective


class SecondRankFails:
    def predict(self, model, inputs, shape):
        if os.environ["RANK"] == "1":
            raise UserError("the second rank's fault")
        return super().predict(model, inputs, shape)


class PoisonedClip:
    """The clip whose caption is "clip number 3" gives NaN, as one that overflows would."""

    def encode_text(self, encoders, caption):
        text = super().encode_text(encoders, caption)["text"].clone()
        return {"text": text.fill_(1234) if caption == "clip number 3" else text}

    def denoiser_inputs(self, noisy, timestep, sample, dtype):
        poisoned = (sample["text"] == 1234).flatten(1).all(1).view(-1, 1, 1, 1, 1)
        return super().denoiser_inputs(noisy.masked_fill(poisoned, torch.nan), timestep, sample, dtype)


class BrokenLoader:
    """Trains well, and its LoRA is then loaded with an option that the pipeline refuses."""

    def lora_loader_options(self):
        return {"hotswap": True}


class Greedy:
    """Asks for more memory than any machine has on clips that are wider than high."""

    def predict(self, model, inputs, shape):
        if shape[-1] > shape[-2]:
            torch.empty(2**60, dtype=torch.uint8)
        return super().predict(model, inputs, shape)


class SecondRankCrashes:
    """The second rank has a segmentation fault while the first is busy, and so can act on SIGTERM."""

    def encode_text(self, encoders, caption):
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(60)


class KilledByTheKernel:
    """Ends as the OOM killer would end it, on clips that are wider than high."""

    def predict(self, model, inputs, shape):
        if shape[-1] > shape[-2]:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().predict(model, inputs, shape)


_FAMILIES = {
    "wan": Wan,
    "wan_vace": WanVACE,
    "cogvideox": CogVideoX,
    "cogvideox_control": CogVideoXFunControl,
    "easyanimate": EasyAnimate,
    "easyanimate_control": EasyAnimateControl,
    "easyanimate_v3": EasyAnimateV3,
    "svd": SVD,
    "ltx": LTXVideo,
    "ltx_t2v_13b": LTXVideo,
    "hunyuan": HunyuanVideo,
}


def __getattr__(name):
    """`planted.LatentScale_wan` is Wan's adapter with that fault."""
    fault, _, family = name.partition("_")
    if fault not in globals() or family not in _FAMILIES:
        raise AttributeError(name)
    return type(name, (globals()[fault], _FAMILIES[family]), {})

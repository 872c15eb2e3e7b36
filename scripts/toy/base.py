"""Writes the pipeline that the toy's denoiser is pretrained from: a trained VAE beside untrained other parts."""

import argparse
import string
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from vidtune.data.sources.demo import SHAPES, SUBJECTS, Scenes, at_night, draw_clip
from vidtune.loading.parts import bundled

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PARTS = {name: part["config"] for name, part in bundled("architecture", "toy")["parts"].items()}
RATE = 3e-3
# Noise in proportion to the latents stands in for a KL term, under which so short a run learns to ignore them.
LATENT_NOISE = 0.1


def any_scenes(count: int) -> Scenes:
    """Half are night scenes. The rest have any colours, size, path and horizon, so that new looks can be taught."""
    subjects = [SUBJECTS[index] for index in torch.randint(len(SUBJECTS), (count,)).tolist()]
    night = at_night(subjects, torch.default_generator)
    start = torch.rand(count, 2) * 0.7 + 0.15
    free = Scenes(
        shape=torch.randint(len(SHAPES), (count,)),
        colour=torch.where(torch.rand(count, 1) < 0.6, night.colour, torch.rand(count, 3) * 0.94 + 0.03),
        radius=torch.rand(count) * 0.16 + 0.12,
        start=start,
        end=start + torch.rand(count, 2) - 0.5,
        backdrop=torch.rand(count, 3, 3) ** (torch.rand(count, 1, 1) + 0.3) * 0.94 + 0.03,
        horizon=torch.rand(count) * 0.7 + 0.45,
    )
    mixed = (torch.stack(pair, 1).flatten(0, 1)[:count] for pair in zip(night, free, strict=True))
    return Scenes(*(values.to(DEVICE) for values in mixed))


def videos(scenes: Scenes) -> torch.Tensor:
    return draw_clip(scenes, 9, 64, 64).permute(0, 4, 1, 2, 3).contiguous() * 2 - 1


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    """A step is thousands of tiny kernels, which a CUDA graph launches as one."""
    with torch.cuda.stream(warmup := torch.cuda.Stream()):
        warmup.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@torch.no_grad()
def untrained_vae() -> Any:
    vae = diffusers.AutoencoderKLWan(**PARTS["vae"])
    for name, parameter in vae.named_parameters():
        # Residual blocks start as the identity, and the posterior's variance is fixed near zero.
        if name.endswith(("bias", "conv2.weight", "proj.weight")):
            parameter.zero_()
    vae.quant_conv.weight[vae.z_dim :], vae.quant_conv.bias[vae.z_dim :] = 0, -20
    return vae


def optimizers(vae: Any) -> list[torch.optim.Optimizer]:
    """Muon for the inner convolutions, which it sees as matrices over the same memory, and Adam for the rest."""
    matrices, rest = [], []
    for name, parameter in vae.named_parameters():
        parameter.grad = torch.zeros_like(parameter)
        if name.endswith("weight") and "quant" not in name:
            matrices.append(matrix := parameter.detach().flatten(1))
            matrix.grad = parameter.grad.flatten(1)
        else:
            rest.append(parameter)
    muon = torch.optim.Muon(matrices, RATE, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    return [muon, torch.optim.Adam(rest, RATE, betas=(0.9, 0.99))]


def train(vae: Any, seconds: float, batch_size: int, graph: bool) -> int:
    """The rate falls with the clock. Returns the number of steps."""
    pool, both = any_scenes(batch_size * 4096), optimizers(vae)
    count = len(pool.shape)

    def gradients() -> None:
        vae.zero_grad(set_to_none=False)
        chosen = torch.randint(count, (batch_size,), device=DEVICE)
        clips = videos(Scenes(*(values[chosen] for values in pool)))
        latents = vae.encode(clips).latent_dist.mode()
        spread = (latents - latents.mean((0, 2, 3, 4), keepdim=True)).square().mean().sqrt()
        error = vae.decode(latents + LATENT_NOISE * spread * torch.randn_like(latents)).sample - clips
        (error.abs().mean() + 2 * error.square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)

    began, steps = time.monotonic(), 0
    step = as_graph(gradients) if graph else gradients
    while (left := 1 - (time.monotonic() - began) / seconds) > 0:
        steps += 1
        step()
        for optimizer in both:
            optimizer.param_groups[0]["lr"] = RATE * min(steps / 30, 1, left / 0.7)
            optimizer.step()
    return steps


@torch.no_grad()
def calibrate(vae: Any, count: int) -> None:
    """Sets the latents' statistics. One scale for all channels keeps the little-used ones from being amplified."""
    clips = videos(any_scenes(count))
    latents = vae.encode(clips).latent_dist.mode()
    mean = latents[::2].mean((0, 2, 3, 4), keepdim=True)
    scale = round(float((latents[::2] - mean).std()), 4)
    means = [round(value, 4) for value in mean.flatten().tolist()]
    vae.register_to_config(latents_mean=means, latents_std=[scale] * len(means))
    psnr = -10 * ((vae.decode(latents).sample - clips) / 2).square().mean((1, 2, 3, 4)).log10()
    print(f"PSNR on new clips: {psnr[::2].mean():.1f} dB at night, {psnr[1::2].mean():.1f} dB in any look")


def tokenizer() -> Any:
    """A token for each word of the captions, and for each character of any other text."""
    words = sorted({f"▁{word}" for subject in SUBJECTS for word in subject.caption.split()})
    pieces = [*words, "▁", *sorted(set(string.printable) - set(string.whitespace)), "▁indoors"]
    vocabulary = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")] + [(piece, -1.0) for piece in pieces]
    return transformers.T5Tokenizer(vocab=vocabulary, **PARTS["tokenizer"])


@torch.no_grad()
def denoiser() -> Any:
    model = diffusers.WanTransformer3DModel(**PARTS["transformer"])
    model.proj_out.weight.zero_()
    for block in model.blocks:
        # A caption is 6 tokens among 512, so cross-attention must be sharp from the start to see it at all.
        block.attn2.norm_q.weight.fill_(1.5)
        block.attn2.norm_k.weight.fill_(1.5)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=80, help="how long to train the VAE")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--eager", action="store_true", help="use no CUDA graph")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    untrained = {
        "tokenizer": tokenizer(),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**PARTS["text_encoder"])),
        "transformer": denoiser(),
        "scheduler": diffusers.UniPCMultistepScheduler(**PARTS["scheduler"]),
    }
    vae = untrained_vae().to(DEVICE)
    steps = train(vae, options.seconds, options.batch_size, graph=DEVICE.type == "cuda" and not options.eager)
    print(f"VAE: {steps} steps of {options.batch_size} clips")
    torch.backends.cudnn.benchmark = False
    calibrate(vae, 8 * options.batch_size)
    diffusers.WanPipeline(vae=vae.cpu(), **untrained).save_pretrained(options.folder)

"""Goes on pretraining the toy's denoiser at 128×128 and 256×256, for the time-to-quality benchmark.

Released video models have been pretrained at several sizes, and the benchmark's model should be like them in that. The
clips are drawn and encoded on the device, which is much faster than writing and reading thousands of videos.
"""

import argparse
import itertools
from pathlib import Path

import torch
from clips import indoors

import vidtune
from mosaic import TOKENS, one_padding_token
from vidtune.data.sources.demo import SUBJECTS, Scenes, at_night, draw_clip
from vidtune.models.factory import open_adapter
from vidtune.utils import randomness

# The batch size for each height and width. The steps take them in turn.
BATCH_SIZES = {128: 8, 256: 3}
SHIFT = 3


@torch.no_grad()
def encoded_clips(adapter, parts, side: int, rounds: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return latents and text embeddings of each subject, `rounds` times at night and as often indoors."""
    latents, texts = [], []
    for inside in (False, True):
        captions = [subject.caption + " indoors" * inside for subject in SUBJECTS]
        text = torch.cat([adapter.encode_text(parts, caption)["text"][:, :TOKENS] for caption in captions])
        for number in range(rounds):
            scenes = at_night(SUBJECTS, generator := randomness.generator("larger", side, inside, number))
            scenes = indoors(scenes, generator) if inside else scenes
            pixels = draw_clip(Scenes(*(values.to(device) for values in scenes)), 9, side, side)
            latents += [adapter._latents(parts["vae"], some) for some in (2 * pixels.movedim(4, 1) - 1).split(2)]
            texts.append(text)
    return torch.cat(latents), torch.cat(texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the denoiser")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--rounds", type=int, default=1, help="clips of each subject, look and size")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    adapter = open_adapter(vidtune.compose().model)
    parts = {name: adapter.parts.load(name, torch.device(device)) for name in (*adapter.text_parts, "vae")}
    data = {side: encoded_clips(adapter, parts, side, options.rounds, device) for side in BATCH_SIZES}

    torch.manual_seed(0)
    model = adapter.parts.load_model("transformer", torch.float32, torch.device(device)).requires_grad_().train()
    optimizer = torch.optim.AdamW(model.parameters(), 1.5e-3, betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / 50, 1 - at / options.steps))
    for step, (side, batch) in zip(range(options.steps), itertools.cycle(BATCH_SIZES.items())):
        latents, texts = data[side]
        chosen = torch.randint(len(latents), (batch,), device=device)
        clean, text = latents[chosen], texts[chosen] * (torch.rand(batch, 1, 1, device=device) > 0.1)
        level = torch.rand(batch, device=device)
        level = SHIFT * level / (1 + (SHIFT - 1) * level)
        noise = torch.randn_like(clean)
        with one_padding_token(model, text):
            prediction = model(clean.lerp(noise, level.view(-1, 1, 1, 1, 1)), 1000 * level, text).sample
        loss = torch.nn.functional.mse_loss(prediction, noise - clean)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 200 < len(BATCH_SIZES):
            print(f"step {step}, side {side}: loss {loss.item():.3f}", flush=True)
    model.half().save_pretrained(options.folder)


if __name__ == "__main__":
    main()

"""The stock loop and DiffSynth-Studio's for time_to_quality.py, on the model and the latents that it has written.

Both train a LoRA of rank 32 on the attention projections with gradient checkpointing, fused AdamW, clipping and a
cosine schedule. DiffSynth brings its own model, LoRA and loss.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import diffusers.optimization
import peft
import torch
from safetensors.torch import load_file
from speed_peer import stand_in_for_what_training_does_not_use

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANK, SHIFT = 32, 3


def stock(folder: Path) -> tuple[torch.nn.Module, Callable, Callable]:
    """Return the model, a function that predicts, and one that gives the loss of a training clip."""
    model = diffusers.WanTransformer3DModel.from_pretrained(folder / "model" / "transformer").to(DEVICE)
    model.requires_grad_(False).enable_gradient_checkpointing()
    model.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))

    def predict(noisy: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return model(noisy, timestep, text).sample

    def loss_of(clean: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        level, noise = torch.rand(1, device=DEVICE), torch.randn_like(clean)
        level = SHIFT * level / (1 + (SHIFT - 1) * level)
        return torch.nn.functional.mse_loss(predict(clean.lerp(noise, level), 1000 * level, text), noise - clean)

    return model, predict, loss_of


def peer(folder: Path) -> tuple[torch.nn.Module, Callable, Callable]:
    stand_in_for_what_training_does_not_use()
    from diffsynth.diffusion import DiffusionTrainingModule, FlowMatchSFTLoss
    from diffsynth.models.wan_video_dit import WanModel
    from diffsynth.pipelines.wan_video import WanVideoPipeline

    config = json.loads((folder / "model" / "transformer" / "config.json").read_text())
    model = WanModel(
        **{key: config[key] for key in ("ffn_dim", "text_dim", "freq_dim", "eps", "patch_size", "num_layers")},
        dim=config["num_attention_heads"] * config["attention_head_dim"],
        num_heads=config["num_attention_heads"],
        in_dim=config["in_channels"],
        out_dim=config["out_channels"],
        has_image_input=False,
    )
    model.load_state_dict(load_file(folder / "peer.safetensors"))
    model.to(DEVICE).requires_grad_(False)
    DiffusionTrainingModule().add_lora_to_model(model, list("qkvo"), RANK, upcast_dtype=torch.float32)
    pipeline = WanVideoPipeline(device=DEVICE, torch_dtype=torch.float32)
    pipeline.dit = model
    pipeline.scheduler.set_timesteps(1000, training=True, shift=SHIFT)

    def predict(noisy: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return pipeline.model_fn(dit=model, latents=noisy, timestep=timestep, context=text)

    def loss_of(clean: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        return FlowMatchSFTLoss(pipeline, input_latents=clean, context=text, use_gradient_checkpointing=True)

    return model, predict, loss_of


def main(name: str, folder: Path, seed: int, rate: float, steps: int) -> None:
    data = torch.load(folder / "data.pt", map_location=DEVICE)
    torch.manual_seed(seed)
    model, predict, loss_of = {"stock": stock, "peer": peer}[name](folder)

    @torch.no_grad()
    def held_out_loss() -> float:
        errors = [predict(one["noisy"], one["timestep"], one["text"]) - one["target"] for one in data["held_out"]]
        return float(torch.cat(errors).square().mean())

    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, rate, fused=True)
    schedule = diffusers.optimization.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    order = torch.cat([torch.randperm(len(data["training"])) for _ in range(steps)])[:steps]
    before, started = held_out_loss(), time.perf_counter()
    for index in order:
        clip = data["training"][index]
        loss = loss_of(clip["mean"], clip["text"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        loss.item()
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "losses": [before, held_out_loss()]}))


if __name__ == "__main__":
    name, folder, seed, rate, steps = sys.argv[1:]
    main(name, Path(folder), int(seed), float(rate), int(steps))

"""Models and clips for the benchmarks. A model is a folder of configs, trained with `model.weights=random`."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from vidtune.data import video
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts

PRESETS = {"wan": "wan1_3b", "cogvideox": "cogvideox5b", "easyanimate": "easyanimate7b", "svd": "svd"}
PRESETS |= {"ltx": "ltx2b", "hunyuan": "hunyuan_video"}
_MINIATURES = {"wan": "wan_t2v", "cogvideox": "cogvideox_t2v", "easyanimate": "easyanimate_t2v", "svd": "svd_i2v"}
_MINIATURES |= {"ltx": "ltx_t2v", "hunyuan": "hunyuan_t2v"}


@dataclass(frozen=True)
class Workload:
    family: str
    # Frames, height and width.
    bucket: tuple[int, int, int]
    # Of the denoiser. Without them it is the released one.
    width: int | None = None
    layers: int | None = None
    # The channels of the VAE's layers, beside a denoiser of a given width. Without it they are the miniature's few.
    vae_width: int | None = None

    def overrides(self, folder: Path) -> list[str]:
        """Writes the model and a clip under `folder`, if they are not there."""
        frames, *size = self.bucket
        model, clips = folder / f"{self.family}-{self.width}-{self.layers}", folder / "x".join(map(str, self.bucket))
        if self.vae_width:
            model = model.with_name(f"{model.name}-{self.vae_width}")
        if not model.exists():
            _write_model(self._description(), model)
        if not clips.exists():
            write_clip(clips, self.bucket)
        return [
            *(f"model={PRESETS[self.family]}", f"model.path={model}", "model.weights=random", "data=folder"),
            *(f"data.path={clips}", f"data.frames={frames}", f"data.size={size}".replace(" ", ""), "data.fps=8"),
            *("data.variants=1", f"data.cache_dir={folder / 'cache'}", "train.condition_dropout=0"),
            "validation.enabled=false",
        ]

    def _description(self) -> dict:
        if self.width is None:
            return _with_a_shallow_text_encoder(bundled("architecture", PRESETS[self.family]))
        description = bundled("miniature", _MINIATURES[self.family])
        if self.vae_width:
            vae = description["parts"]["vae"]["config"]
            if self.family == "wan":
                vae["base_dim"] = self.vae_width
            else:
                vae["block_out_channels"] = [self.vae_width] * len(vae["block_out_channels"])
        width, heads = self.width, self.width // 64
        if self.family == "svd":
            shape = {"block_out_channels": [width, 2 * width], "num_attention_heads": [heads, 2 * heads]}
            description["parts"]["unet"]["config"] |= shape | {"layers_per_block": self.layers}
            return description
        shape = {"num_attention_heads": heads, "attention_head_dim": 64, "num_layers": self.layers}
        own = {
            "wan": {
                "ffn_dim": 4 * width,
                "freq_dim": 256,
                "num_attention_heads": heads // 2,
                "attention_head_dim": 128,
            },
            "cogvideox": {"time_embed_dim": 128},
            "easyanimate": {"time_embed_dim": 128, "mmdit_layers": self.layers},
            "ltx": {"cross_attention_dim": width},
            "hunyuan": {
                "num_layers": self.layers // 3,
                "num_single_layers": self.layers - self.layers // 3,
                "mlp_ratio": 4.0,
                "rope_axes_dim": [16, 24, 24],
            },
        }
        description["parts"]["transformer"]["config"] |= shape | own[self.family]
        return description


def _with_a_shallow_text_encoder(description: dict) -> dict:
    """It only has to fill the cache, and making billions of random weights for that would take most of the time."""
    if encoder := description["parts"].get("text_encoder"):
        config = encoder["config"].get("text_config", encoder["config"])
        config |= {key: 2 for key in ("num_layers", "num_hidden_layers") if key in config}
        config.pop("layer_types", None)
        if "num_layers" in config:
            config["vocab_size"] = 256
        encoder["config"].get("vision_config", {})["depth"] = 1
    return description


def _write_model(description: dict, folder: Path) -> None:
    parts = DescribedParts("", description)
    for name in parts.names:
        (folder / name).mkdir(parents=True)
        if parts.has_weights(name):
            (folder / name / "config.json").write_text(json.dumps(parts.stored_config(name)))
        else:
            parts.load(name).save_pretrained(folder / name)
    (folder / "model_index.json").write_text(json.dumps(parts.index))


def write_clip(folder: Path, bucket: tuple[int, int, int]) -> None:
    coarse = torch.rand(1, 3, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    pixels = torch.nn.functional.interpolate(coarse, bucket, mode="trilinear")[0].permute(1, 2, 3, 0)
    folder.mkdir(parents=True)
    video.write(folder / "clip.mp4", pixels.mul(255).byte().contiguous().numpy(), 8)
    (folder / "clip.txt").write_text("colours drift")


def python(*arguments: object, env: dict[str, str] | None = None) -> str:
    """Runs a fresh interpreter, and returns the last line that it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)}\n{(done.stdout + done.stderr)[-2500:]}")
    return done.stdout.splitlines()[-1]

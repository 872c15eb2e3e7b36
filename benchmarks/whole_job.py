"""Times a whole Wan LoRA job, from video files and a cold cache to the exported weights, against a stock script.

vidtune has no speed or memory flags, so its time includes the plan, the rehearsal, a checkpoint and the export's check.
Validation is off, since the stock script has none.
"""

import argparse
import itertools
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np
import peft
import torch
from safetensors.torch import save_file
from speed import CUDA, WORKLOADS
from speed_stock import prepared, timed
from workloads import Workload, python, write_clip

import vidtune
from vidtune.models.factory import open_adapter
from vidtune.types import Clip

# On a CPU, the model is half as deep as in speed.py and the clips are shorter, so that the steps take minutes in all.
WORKLOAD = WORKLOADS["wan"] if CUDA else Workload("wan", (13, 288, 480), 256, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20 if CUDA else 200)
    parser.add_argument("--clips", type=int, default=4)
    options, workload = parser.parse_args(), WORKLOAD
    with tempfile.TemporaryDirectory() as name:
        folder, (frames, height, width) = Path(name), workload.bucket
        for number in range(options.clips):
            write_clip(folder / "videos" / str(number), (frames + number, height * 3 // 2, width * 3 // 2))
        own = ("select=lora", f"data.path={folder / 'videos'}", f"train.steps={options.steps}", "train.batch_size=1")
        overrides = (*workload.overrides(folder), *own, "strategy.processes=1", f"run.dir={folder / 'run'}")
        seconds = {}
        for contender, command in {"stock": (__file__, "--stock"), "vidtune": ("-m", "vidtune")}.items():
            started = time.perf_counter()
            python(*command, *{text.partition("=")[0]: text for text in overrides}.values())
            seconds[contender] = time.perf_counter() - started
    times = ", ".join(f"{contender} {time:.0f} s" for contender, time in seconds.items())
    print(f"{options.clips} clips, {options.steps} steps: {times}; {seconds['stock'] / seconds['vidtune']:.2f}×")


def stock(*overrides: str) -> None:
    config, device = vidtune.compose(*overrides), torch.device("cuda" if CUDA else "cpu")
    adapter, (height, width) = open_adapter(config.model), config.data.size
    parts = {name: adapter.parts.load(name, device) for name in (*adapter.text_parts, "vae")}
    cached = []
    for path in sorted(Path(str(config.data.path)).rglob("*.mp4")):
        with av.open(path) as file, torch.no_grad():
            pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
            chosen = torch.from_numpy(pixels[: config.data.frames]).permute(0, 3, 1, 2)
            small = torch.nn.functional.interpolate(chosen, (height, width), mode="bicubic", antialias=True)
            latents = adapter.encode_video(parts, Clip(small.permute(0, 2, 3, 1), 8))["mean"]
            cached.append((latents, adapter.encode_text(parts, path.with_suffix(".txt").read_text())["text"]))
    del parts
    (accelerator, model, inputs), samples = prepared(overrides), itertools.cycle(cached)
    dtype = inputs["hidden_states"].dtype

    def loss_of(wrapped: torch.nn.Module) -> torch.Tensor:
        (latents, text), level = next(samples), torch.rand(1, device=device)
        noise = torch.randn_like(latents)
        prediction = wrapped(latents.lerp(noise, level).to(dtype), 1000 * level, text.to(dtype), return_dict=False)[0]
        return torch.nn.functional.mse_loss(prediction.float(), noise - latents)

    timed(accelerator, model, loss_of, config.train.steps)
    save_file(peft.get_peft_model_state_dict(model), Path(str(config.run.dir)).with_name("lora.safetensors"))
    print("saved")


if __name__ == "__main__":
    stock(*sys.argv[2:]) if sys.argv[1:2] == ["--stock"] else main()

"""DiffSynth-Studio's Wan model, LoRA, checkpointing and loss, on a folder that speed.py has written."""

import importlib
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
import transformers  # noqa: F401  It must look for torchvision before any stand-in exists.
from accelerate import Accelerator
from safetensors.torch import load_file
from speed_stock import timed


def main(folder: Path) -> None:
    stand_in_for_what_training_does_not_use()
    from diffsynth.diffusion import DiffusionTrainingModule, FlowMatchSFTLoss
    from diffsynth.models.wan_video_dit import WanModel
    from diffsynth.pipelines.wan_video import WanVideoPipeline

    job = json.loads((folder / "job.json").read_text())
    accelerator, dtype = Accelerator(mixed_precision=job["mixed_precision"]), getattr(torch, job["dtype"])
    with torch.device("meta"):
        model = WanModel(**job["model"])
    model.freqs = WanModel(**job["model"] | {"num_layers": 0}).freqs
    model.load_state_dict(load_file(folder / "weights.safetensors"), assign=True)
    model.to(accelerator.device, dtype if job["rank"] else torch.float32).requires_grad_(not job["rank"])
    if job["rank"]:
        DiffusionTrainingModule().add_lora_to_model(model, list("qkvo"), job["rank"], upcast_dtype=torch.float32)
    pipeline = WanVideoPipeline(device=accelerator.device, torch_dtype=dtype)
    pipeline.dit = model.train()
    pipeline.scheduler.set_timesteps(1000, training=True)
    inputs = {name: torch.randn(1, *shape).to(accelerator.device, dtype) for name, shape in job["inputs"].items()}

    def loss_of(_: torch.nn.Module) -> torch.Tensor:
        with accelerator.autocast():
            return FlowMatchSFTLoss(pipeline, **inputs, use_gradient_checkpointing=True)

    print(json.dumps(timed(accelerator, model, loss_of, job["steps"])))


def stand_in_for_what_training_does_not_use() -> None:
    """Its downloader and its image tools, which do not all install beside every build of torch."""
    import peft  # noqa: F401
    from transformers import AutoTokenizer, Wav2Vec2Processor  # noqa: F401

    for name in ("modelscope", "torchvision", "torchvision.transforms", "imageio", "imageio.v3"):
        try:
            importlib.import_module(name)
        except (ImportError, RuntimeError):
            sys.modules[name] = MagicMock()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

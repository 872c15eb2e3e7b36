"""The baseline: a plain diffusers, peft and Accelerate loop, with stock checkpointing and PyTorch's default attention.

vidtune supplies only the weights, the names of what trains and the cached inputs, so that the work is the same.
"""

import json
import resource
import sys
import time

import peft
import torch
from accelerate import Accelerator


def main(*overrides: str) -> None:
    accelerator, model, inputs = prepared(overrides)
    steps = int(next(text for text in overrides if text.startswith("train.steps=")).partition("=")[2])

    def loss_of(wrapped: torch.nn.Module) -> torch.Tensor:
        prediction = wrapped(**inputs, return_dict=False)[0].float()
        return torch.nn.functional.mse_loss(prediction, torch.randn_like(prediction))

    print(json.dumps(timed(accelerator, model, loss_of, steps)))


def prepared(overrides: tuple[str, ...]) -> tuple[Accelerator, torch.nn.Module, dict]:
    import vidtune
    from vidtune.denoiser.precision import DTYPE_NAMES, resolve_precision
    from vidtune.denoiser.selection import resolve_selection
    from vidtune.models.factory import open_adapter
    from vidtune.types import Bucket

    config = vidtune.compose(*overrides)
    adapter, device = open_adapter(config.model), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = resolve_precision(config.precision, config.model.native.dtype, device).compute
    accelerator = Accelerator(mixed_precision={"fp32": "no"}.get(DTYPE_NAMES[dtype], DTYPE_NAMES[dtype]))
    selection = resolve_selection(config.select, adapter, adapter.parts.empty(adapter.denoiser))
    model = adapter.parts.load_model(adapter.denoiser, dtype if selection.lora else torch.float32, device)
    for name in selection.parameters:
        model.get_parameter(name).requires_grad_()
    if selection.lora:
        peft.inject_adapter_in_model(peft.LoraConfig(**selection.lora.peft_settings()), model)
        for parameter in model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    model.enable_gradient_checkpointing()
    shapes = adapter.shapes(Bucket(config.data.frames, *config.data.size))
    sample = {name: torch.randn(1, *shape, device=device) for name, shape in shapes.items()}
    inputs = adapter.denoiser_inputs(sample["mean"], torch.tensor([500.0], device=device), sample, dtype)
    return accelerator, model.train(), inputs


def timed(accelerator: Accelerator, model: torch.nn.Module, loss_of, steps: int) -> dict:
    """Also the peer's loop."""
    trainable = [value for value in model.parameters() if value.requires_grad]
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trainable, lr=1e-5, fused=True))

    def step() -> float:
        started = time.perf_counter()
        loss = loss_of(model)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - started

    seconds = [step() for _ in range(steps)]
    cuda = accelerator.device.type == "cuda"
    peak = torch.cuda.max_memory_allocated() if cuda else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": seconds, "gib": peak / 2**30, "trainable": sum(value.numel() for value in trainable)}


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Exports a checkpoint: writes it in one of the formats, reloads it, and keeps it only if it predicts the same."""

import dataclasses
import shlex
from pathlib import Path

import torch
from torch import nn

from vidtune.checkpoint.format import Checkpoint
from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import DTYPES, Precision
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.export.contents import CARD, file_sizes, find_damage, read_source
from vidtune.export.example_call import example_call
from vidtune.export.formats import ComfyModelFormat, ExportFormat, choose_format
from vidtune.export.layers import describe_layers, load_adapter_layers, write_layers
from vidtune.export.model_card import advice_for_comfyui, describe_dependence, model_card
from vidtune.export.trained import TrainedWeights
from vidtune.memory.block_swap import load_blocks_on_demand
from vidtune.models.adapter import Adapter
from vidtune.runs.folder import Run, step_name
from vidtune.utils import console, randomness
from vidtune.utils.console import activity
from vidtune.utils.files import require_space, set_aside
from vidtune.utils.host_memory import free_memory, trim_heap
from vidtune.utils.modules import CPU, relative_error
from vidtune.utils.outputs import Output, is_vacant

# The largest relative error between the two predictions that fp32 rounding explains.
TOLERANCE = 1e-4


def export_last(config: Config, adapter: Adapter, run: Run) -> None:
    """Export a run's newest checkpoint to its `export/` folder, in the default format, as the end of training does.

    If that folder already holds this checkpoint whole, nothing is written. Anything else there is moved aside.
    """
    checkpoint = Checkpoint.open(run.checkpoints[-1])
    out = run.export_dir
    try:
        trained = TrainedWeights.of(checkpoint)
        if not is_vacant(out):
            earlier = read_source(out)
            if earlier and (damage := find_damage(out)):
                set_aside_export(out, damage=damage)
            elif earlier == trained.source:
                console.say(f"Step {checkpoint.step} is already exported to {out}")
                return
            else:
                set_aside_export(out, step=earlier.step if earlier else None)
        export_weights(config, adapter, trained, None, out, run.dir)
    except Exception as error:
        error.add_note(f"Training is complete and saved. To export it: vidtune export {shlex.quote(str(run.dir))}")
        raise


def set_aside_export(folder: Path, step: int | None = None, damage: str | None = None) -> None:
    """Rename an earlier export to make way for a new one, and say so. Even a damaged one may hold the user's files.

    `step` is the step that it holds, if that is known, and `damage` is what `find_damage` found in it.
    """
    label = "damaged" if damage else "earlier" if step is None else step_name(step)
    try:
        moved = set_aside(folder, f"export-{label}")
    except OSError as error:
        raise UserError(
            f"{folder} holds an earlier export, and cannot be renamed: {error.strerror}. "
            "Empty it, or give a new folder with --out."
        ) from error
    state = f" is damaged ({damage}), and" if damage else ""
    console.say(f"The earlier export{state} is kept as {moved}")


def export_weights(
    config: Config,
    adapter: Adapter,
    trained: TrainedWeights,
    name: str | None,
    out: Path,
    run_dir: Path,
    dtype: torch.dtype | None = None,
) -> None:
    """Export weights of the run in `run_dir` with `write_export`, and tell the user how to load the result."""
    activity.note(f"exporting {trained.describe()}")
    export, verdict = write_export(config, adapter, trained, name, out, dtype)
    console.say("\n".join([f"Exported {trained.describe()} to {out}", *trained.notes, verdict]))
    for sentence in describe_layers(export):
        console.say(sentence)
    if adapter.parts.is_random and not export.self_contained:
        command = f"vidtune export {shlex.quote(str(run_dir))} --format merged"
        console.say(f"Its base has random weights that are stored nowhere. For a pipeline that loads:\n\n    {command}")
    else:
        console.say(describe_dependence(export, adapter.parts.origin))
        if advice := advice_for_comfyui(config, export):
            console.say(advice)
        if trigger := export.metadata.get("trigger"):
            console.say(console.printable(f"Its prompts need the trigger: {trigger}"))
        usage = export.usage(str(out), export.base_source(), _inference_dtype(config))
        console.say("Load it with:\n\n" + "\n".join(f"    {line}" for line in usage))


def write_export(
    config: Config,
    adapter: Adapter,
    trained: TrainedWeights,
    name: str | None,
    out: Path,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> tuple[ExportFormat, str]:
    """Write an export and its model card. Nothing appears at `out` unless it reloads and matches the trained model.

    Args:
        config: The run's config.
        adapter: The adapter around the base model that the weights were trained from.
        trained: The weights to export.
        name: The value of `--format`, or None for the default.
        out: The folder to write. It must not exist, or be empty.
        dtype: The dtype to write the LoRA or the denoiser in, or None to round nothing.
        device: Where to compare the two models. The default is the GPU if there is one.

    Returns:
        The format that was written, and sentences that give the result of the comparison.
    """
    export = choose_format(name, adapter, trained.selection)
    export = dataclasses.replace(export, dtype=dtype, metadata=trained.metadata(config, adapter))
    with Output(out, "--out").writing_folder() as draft:
        remedy = "Free some space there, or choose another place with --out."
        if export.self_contained:
            remedy += " --format denoiser leaves out the base model's other components."
        require_space(out, export.least_bytes(), "At the least, the export", remedy)
        export.write(draft)
        write_layers(draft, export)
        trim_heap()  # Otherwise the memory of the last shard would still be held during the comparison.
        verdict = " ".join(_verify(share, draft, device) for share in export.per_denoiser())
        usage = export.usage(".", export.base_source(for_sharing=True), _inference_dtype(config))
        usage += example_call(config, adapter)
        card = model_card(config, export, trained, file_sizes(draft), usage, verdict)
        (draft / CARD).write_text(card, encoding="utf-8")
    return export, verdict


def _verify(export: ExportFormat, folder: Path, device: torch.device | None) -> str:
    """Compare the predictions of one denoiser, reloaded from the export and as trained, and raise if they differ.

    Both run in fp32 with one block in memory at a time, so that the check is as strict for a 14B model as for a
    miniature, and needs little memory.
    """
    adapter = export.adapter
    if device is None:
        # diffusers' loader of single files builds the whole model, which only the CPU may have memory for.
        use_gpu = torch.cuda.is_available() and not isinstance(export, ComfyModelFormat)
        device = torch.device("cuda") if use_gpu else CPU

    expected = _predict_with(export.trained, adapter, device)
    reloaded = _predict_reloaded(export, folder, device)
    subject = f"the {export.expert} expert" if export.expert else "it"
    if export.dtype in (None, torch.float32):
        error = _require_same(reloaded, expected)
        return f"Reloaded, {subject} matches the trained model to a relative error of {error:.0e}."

    # A tolerance that allowed for half precision would let a wrong scale through. So the values are checked before they
    # are rounded, and the files are checked against the rounded values.
    _require_same(_predict_with(dataclasses.replace(export, dtype=None).stored(), adapter, device), expected)
    error = _require_same(reloaded, _predict_with(export.stored(), adapter, device))
    rounding = relative_error(reloaded, expected)
    training = relative_error(_predict_with(Selection([]), adapter, device), expected)
    return (
        f"Reloaded, {subject} matches the rounded weights to a relative error of {error:.0e}. Rounding them to "
        f"{str(export.dtype).removeprefix('torch.')} moves the prediction by {rounding:.1e}, where training moved it "
        f"by {training:.1e}."
    )


def _predict_reloaded(export: ExportFormat, folder: Path, device: torch.device) -> torch.Tensor:
    model = export.reload(folder, device)
    load_adapter_layers(model, export, folder, device)
    return predict_fixed_input(model, export.adapter, device)


def _predict_with(selection: Selection, adapter: Adapter, device: torch.device) -> torch.Tensor:
    meta = MetaDenoiser.create(adapter, selection, Precision())
    load_blocks_on_demand(meta.model, meta.blocks, meta.value, device)
    prediction = predict_fixed_input(meta.model, adapter, device)
    del meta
    free_memory()
    return prediction


def _require_same(prediction: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative error between two predictions, and raise unless fp32 rounding explains it."""
    error = relative_error(prediction, expected)
    if not error <= TOLERANCE:  # Written this way so that NaN fails.
        raise UserError(
            f"The export, reloaded, differs from the trained model by {error:.1e}, so it was not kept.\n"
            "No checkpoint is affected. Try `vidtune export` with --format merged."
        )
    return error


@torch.no_grad()
def predict_fixed_input(model: nn.Module, adapter: Adapter, device: torch.device) -> torch.Tensor:
    """Return a denoiser's prediction for one fixed, small, random sample, as fp32 [1, C, T, H, W] on the CPU."""
    objective = adapter.objective()
    geometry = adapter.geometry()
    bucket = geometry.smallest()
    if geometry.only:
        # Where only the full size is accepted, one frame of it still runs every layer, and does not take a CPU hours.
        bucket = geometry.only._replace(frames=geometry.min_frames)

    generator = randomness.generator("export")
    sample = {name: torch.randn(1, *shape, generator=generator) for name, shape in adapter.shapes(bucket).items()}
    noisy = adapter.clean_latents(sample, generator).to(device)
    timestep = torch.tensor([objective.timestep(sum(objective.bounds) / 2)], device=device)
    sample = {name: tensor.to(device) for name, tensor in sample.items()}
    inputs = adapter.denoiser_inputs(noisy, timestep, sample, torch.float32)
    # TF32 convolutions would use up the whole tolerance.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return adapter.predict(model.eval(), inputs, noisy.shape).float().cpu()


def _inference_dtype(config: Config) -> torch.dtype:
    """Return the dtype in which the instructions load the export."""
    return torch.float32 if config.model.weights == "miniature" else DTYPES[config.model.native.dtype]

"""The text of `vidtune --help`, and the description and examples in each verb's own `--help`."""

import argparse
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from vidtune.config.schema import KEYS
from vidtune.config.search import group_options

_WIDTH = 100


class VerbHelp(NamedTuple):
    """What the help says about one verb. The tests check that every example is a valid command."""

    # The verb's line in `vidtune --help`.
    summary: str
    description: str
    examples: tuple[str, ...]
    # The config keys that are most used with the verb. Its help quotes them from the schema.
    keys: tuple[str, ...] = ()


VERBS = {
    "train": VerbHelp(
        "Fine-tune a model and export its weights (the default)",
        "Fine-tune a model and export its weights. The job checks its config, encodes the dataset into the cache, "
        "trains with one process for each GPU, and writes the result to export/ in the run folder. Repeating the "
        "command with the same run.dir resumes the run, as `vidtune resume` does.",
        (
            "vidtune train model=wan1_3b select=lora data=folder data.path=clips run.dir=runs/first",
            "vidtune train model=svd select=temporal data=folder data.path=clips 'data.size=[320,512]'",
            r'''vidtune train select=regex "select.patterns=['blocks\.(0|1)\.attn1']"''',
            "vidtune train -m select=lora,temporal optim.lr=1e-4,3e-4",
        ),
        ("data.path", "data.size", "data.frames", "train.steps", "train.batch_size", "optim.lr", "run.dir"),
    ),
    "resume": VerbHelp(
        "Continue a run from its last checkpoint, with its own settings",
        "Continue a run from its last checkpoint. It uses the config that the run saved, so only the settings that you "
        "give here change. To train a finished run further, raise train.steps or train.epochs.",
        (
            "vidtune resume runs/first",
            "vidtune resume runs/first train.steps=4000 optim.lr=5e-5",
            "vidtune resume runs/first strategy=fsdp data.path=/mnt/clips",
        ),
    ),
    "plan": VerbHelp(
        "Estimate a job's memory, disk space and time",
        "Estimate the GPU memory, host memory, disk space and time that a training job needs, on this machine or on "
        "one that you describe. It needs no GPU, weights or data. If the job does not fit, it prints overrides that "
        "would make it fit, or the largest clips that do, and exits with status 1. With strategy=auto, it finds the "
        "fastest settings that fit.",
        (
            "vidtune plan model=wan1_3b select=lora hardware.gpu=rtx4090",
            "vidtune plan model=wan14b_i2v strategy=auto hardware.gpus=8 hardware.gpu_gib=80",
        ),
        ("hardware.gpus", "hardware.gpu", "hardware.gpu_gib", "hardware.host_gib"),
    ),
    "prepare": VerbHelp(
        "Split raw footage at its cuts, caption it, and write a dataset's manifest",
        "Turn a folder of raw footage into a dataset, without changing or copying a file. It splits the videos at "
        "their cuts, finds black bars, flags faulty clips, groups near-duplicates and, if asked, writes captions. The "
        "result is DIR/metadata.jsonl, on which data=manifest trains, and the page DIR/review.html. Repeating the "
        "command does only what is new, and keeps your edits to the manifest.",
        (
            "vidtune prepare raw --out clips",
            "vidtune prepare raw --out clips --captioner",
            "vidtune prepare raw --out clips --captioner http://localhost:8000/v1",
        ),
    ),
    "data": VerbHelp(
        "Show what happens to each clip of a dataset, and draw a contact sheet",
        "Show what training would do with each clip of a dataset: its bucket, the share that is lost to cropping and "
        "its length after resampling, or the reason why it is skipped. It then prints a histogram of the buckets and "
        "draws a contact sheet. It needs no weights.",
        (
            "vidtune data model=wan14b data=folder data.path=clips",
            "vidtune data model=wan14b data=manifest data.path=clips/metadata.csv",
        ),
        ("data.path", "data.size", "data.frames", "data.fps", "data.sheet", "data.inspect_limit"),
    ),
    "cache": VerbHelp(
        "Precompute the latents and text embeddings that a run will use",
        "Precompute the latents and text embeddings that a training job with the same overrides will use, and store "
        "them in the cache. Training does this by itself, so you need this verb only to encode ahead of time. With "
        "data.shards_out, it writes the dataset as pre-encoded tar shards.",
        (
            "vidtune cache model=wan1_3b data=folder data.path=clips",
            "vidtune cache model=wan14b data=webdataset data.path=raw data.shards_out=encoded",
        ),
        ("data.path", "data.cache_dir", "data.shards_out", "data.machines", "data.machine"),
    ),
    "check": VerbHelp(
        "Check that training matches the model's stock diffusers pipeline",
        "Check that training gives the denoiser the same inputs, noise and timesteps as the model's stock diffusers "
        "pipeline does. Run it after you write or change a model adapter. It runs on the CPU and reads no denoiser "
        "weights. If the preset has not been downloaded, it uses a tiny random pipeline of the same classes.",
        ("vidtune check model=cogvideox5b_i2v", "vidtune check model=wan22_a14b model.options.expert=low_noise"),
        ("model.adapter", "model.path", "model.options"),
    ),
    "doctor": VerbHelp(
        "Check that this machine trains correctly, and print a report",
        "Check the driver, the torch build, the kernels, pinned memory, the disks and the links between ranks. Then "
        "train a miniature under each precision and strategy that this machine allows, compare each with one device, "
        "and set a memory plan beside its measured peak. It takes a few minutes, downloads nothing and leaves no "
        "files. If a check fails, it says what to do and exits with status 1.",
        ("vidtune doctor --json", "vidtune doctor --only links --only strategy=fsdp"),
    ),
    "sample": VerbHelp(
        "Generate videos from a run's weights or from a base model, on one GPU or several",
        "Generate videos from a run's checkpoint, and from the base model with the same seeds for comparison. The "
        "settings that you leave out come from the run's validation.* keys. With several checkpoints or --strength, "
        "it draws them all in a labeled grid. With model=PRESET in place of a run, only "
        "that model is sampled. With --processes, the GPUs share each video by context parallelism and hold a shard "
        "of the weights each, where the model allows it. strategy.context_parallel=1 gives each GPU its own videos, "
        "and strategy=ddp, fsdp or fsdp_offload says where the weights go. Sampling on several processes has been "
        "tested on CPUs, and has not run on GPUs.",
        (
            'vidtune sample runs/first --prompt "a kite rises" --samples 3',
            "vidtune sample runs/first/checkpoints/* --strength 0.6 1",
            "vidtune sample runs/first --best --no-base --size 480 832",
            'vidtune sample model=wan14b --prompt "a kite rises" --processes 4',
            "vidtune sample runs/first --samples 8 --processes 8 strategy.context_parallel=1",
        ),
        ("speed.attention", "memory.stream_frozen", "memory.chunks", "memory.text_encoder", "memory.vae"),
    ),
    "evaluate": VerbHelp(
        "Score what a run learned, forgot and copied, beside its base model",
        "Score each checkpoint of a run beside the base model, on the same seeds: what it has learned, what it has "
        "forgotten, whether it copies its training clips, whether its samples have collapsed, and whether it listens "
        "to its captions. It also names the captions that are likely wrong. The scores go into scores.json and "
        "report.html in the run folder, and a checkpoint that has been scored is not scored again. It runs on one "
        "GPU, and downloads a small image model for the embeddings.",
        (
            "vidtune evaluate runs/first",
            "vidtune evaluate runs/first --best --samples 8 validation.inference_steps=20",
            'vidtune evaluate runs/first --prompt "a kite rises" --embedder facebook/dinov2-base',
            "vidtune evaluate runs/first data.holdout_path=unseen",
        ),
        ("validation.guidance", "validation.seed", "validation.size", "validation.frames", "data.holdout_path"),
    ),
    "export": VerbHelp(
        "Write the weights of a run's checkpoint for diffusers or ComfyUI",
        "Write the weights of a run's checkpoint as a LoRA file, a diffusers pipeline or a ComfyUI file, and verify "
        "them by reading them back. It needs only a CPU, whichever strategy trained the run. It can also average "
        "checkpoints, set the strength, cut a LoRA's rank and write half precision, in that order.",
        (
            "vidtune export runs/first --format merged --out merged",
            "vidtune export runs/first --best --format comfyui",
            "vidtune export runs/first --average 2 --strength 0.8 --rank 16 --dtype bf16",
            "vidtune export runs/first --format merged model.path=/mnt/wan",
        ),
    ),
    "convert": VerbHelp(
        "Convert a checkpoint or a LoRA from elsewhere for diffusers or ComfyUI",
        "Convert weights that vidtune did not train to diffusers' format or to ComfyUI's. The source may be a single "
        "file (safetensors, fp8, GGUF or PyTorch), an original release, another trainer's ZeRO or FSDP checkpoint, or "
        "a LoRA in any dialect. It needs no GPU, reads one tensor at a time, and never runs pickled code. Training "
        "needs no conversion: model.components and select.init read these files as they are.",
        (
            "vidtune convert output/checkpoint-2000 --model wan14b --base /mnt/wan --out converted",
            "vidtune convert last.ckpt --model wan1_3b --format comfyui --dtype bf16 --out tuned.safetensors",
            "vidtune convert style.safetensors --model wan14b --out style-for-diffusers",
        ),
    ),
    "report": VerbHelp(
        "Write an HTML report on a run or a sweep",
        "Write one self-contained HTML page with the loss curves and sample videos of a run. For several runs, the "
        "page also ranks them by held-out loss, and averages those that differ only in their seed. A folder beside the "
        "page gets the table as CSV and LaTeX, and the curves and strips of frames as PDF and SVG.",
        ("vidtune report runs/first", "vidtune report runs/first runs/second --out comparison.html"),
    ),
}

_OVERVIEW = """\
vidtune fine-tunes video diffusion models.

Usage: vidtune [verb] [flags] [group=option] [key=value] ...

Verbs:
{verbs}

`vidtune VERB --help` describes a verb and its flags. `vidtune --cfg job` prints every config key,
and `vidtune --version` prints the version.

{groups}

Examples:
  vidtune                                   # the demo, which needs only a CPU and downloads nothing
  vidtune model=wan1_3b select=lora data=folder data.path=clips
  vidtune -m select=lora,temporal optim.lr=1e-4,3e-4
  vidtune plan model=wan14b_i2v strategy=auto hardware.gpus=8 hardware.gpu_gib=80
  vidtune resume runs/first train.steps=4000
  vidtune export runs/first --format merged --out merged"""


def overview(folders: Iterable[Path]) -> str:
    """Return the text of `vidtune --help`. It also lists the group options in `folders`."""
    verbs = "\n".join(f"  {verb:<12}{text.summary}" for verb, text in VERBS.items())
    return _OVERVIEW.format(verbs=verbs, groups=describe_groups(folders))


def describe_groups(folders: Iterable[Path]) -> str:
    """Return the part of the help that lists the options of each config group."""
    rows = [_row(group, ", ".join(options), indent=14) for group, options in group_options(folders).items()]
    return "\n".join(["Groups, chosen with group=option:", *rows])


def verb_parser(verb: str, usage: str | None = None, add_help: bool = True) -> argparse.ArgumentParser:
    """Return a parser with the verb's description, its examples and the `--json` flag that all verbs share."""
    text = VERBS[verb]
    epilog = []
    if text.keys:
        epilog.append("Common keys, set with key=value (`vidtune --cfg job` prints them all):")
        epilog += [_row(key, KEYS[key].help, indent=24) for key in text.keys]
        epilog.append("")
    epilog.append("Examples:")
    epilog += [f"  {example}" for example in text.examples]
    parser = argparse.ArgumentParser(
        prog=f"vidtune {verb}",
        usage=usage,
        description=textwrap.fill(text.description, _WIDTH),
        epilog="\n".join(epilog),
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, width=_WIDTH),
        add_help=add_help,
        allow_abbrev=False,
    )
    # `main` takes this flag out of the arguments, so that it applies to errors too. It is here for the help.
    parser.add_argument(
        "--json", action="store_true", help="print only the result, as JSON, and send all else to standard error"
    )
    return parser


def _row(name: str, text: str, indent: int) -> str:
    first = f"  {name}".ljust(indent)
    return textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=" " * indent, break_on_hyphens=False)

"""The text of `--help`."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

from vidtune.config.search import group_options

VERBS = {
    "train": "Fine-tune, and export the weights (the default)",
    "plan": "Itemise GPU and host memory without downloading weights; exits with 1 if the job does not fit",
    "data": "Say what becomes of every clip, and draw a contact sheet; needs no weights",
    "cache": "Encode the clips and captions that a run will draw; train does this by itself",
    "check": "Prove the model's adapter against its stock diffusers pipeline",
    "sample": "Make videos from a run folder; see `vidtune sample --help`",
    "export": "Write weights from a run folder; see `vidtune export --help`",
    "report": "Write report.html for a run or a sweep: ranking, curves and videos",
}

_EXAMPLES = r"""Flags:
  -m, --multirun     Sweep over comma-separated values; the same command again finishes what is left
  --config-dir DIR   Also take <group>/<option>.yaml files and adapter modules from DIR
  --cfg job          Print every key with its value, and stop (add --resolve for final values)
  --info             Where Hydra looks for configs, and what it composed
  --json             Print only the result, as JSON; all else goes to standard error
  --version

Examples:
  vidtune                                   # the demo: a CPU is enough, nothing is downloaded
  vidtune model=wan1_3b select=lora data=folder data.path=clips
  vidtune model=svd select=temporal data=folder data.path=clips 'data.size=[320,512]'
  vidtune select=regex "select.patterns=['blocks\.(0|1)\.attn1']"
  vidtune -m select=lora,temporal optim.lr=1e-4,3e-4
  vidtune plan model=wan14b_i2v strategy=auto hardware.gpus=8 hardware.gpu_gib=80
  vidtune data model=wan14b data=manifest data.path=clips/metadata.csv
  vidtune check model=cogvideox5b_i2v
  vidtune export runs/first --format merged --out merged"""


def usage(folders: Iterable[Path]) -> str:
    verbs = [f"  {verb:<12}{text}" for verb, text in VERBS.items()]
    groups = [
        textwrap.fill(", ".join(options), 100, initial_indent=f"  {group:<12}", subsequent_indent=" " * 14)
        for group, options in group_options(folders).items()
    ]
    head = "vidtune fine-tunes video diffusion models.\n\nUsage: vidtune [verb] [flags] [group=option] [key=value] ..."
    return "\n".join([head, "", "Verbs:", *verbs, "", "Groups:", *groups, "", _EXAMPLES])

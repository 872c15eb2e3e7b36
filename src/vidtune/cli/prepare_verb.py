"""The verb `prepare`, which takes a folder of raw footage and no config."""

import argparse
import importlib
from typing import Any

from vidtune.cli.help import verb_parser
from vidtune.preparation.options import (
    DEFAULT_CAPTION_FRAMES,
    DEFAULT_CAPTIONER,
    DEFAULT_CLIP_SECONDS,
    DEFAULT_SIZE,
    Options,
)
from vidtune.utils.files import absolute_path


def run(arguments: list[str]) -> dict[str, Any]:
    """Run the verb in this process, and return what it prints under `--json`."""
    options = Options(**{name: value for name, value in vars(parse(arguments)).items() if name != "json"})
    # This is imported by name because it needs numpy, and nothing in this package may.
    return importlib.import_module("vidtune.preparation.pipeline").prepare(options)


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parse the verb's arguments. `--help` prints the help and exits, and a wrong flag exits with status 2."""
    parser = verb_parser("prepare", usage="vidtune prepare FOLDER --out DIR [--captioner [MODEL_OR_URL]] [flags]")
    parser.add_argument("folder", type=absolute_path, metavar="FOLDER", help="the footage, which is only read")
    parser.add_argument(
        "--out", required=True, type=absolute_path, metavar="DIR", help="the folder for metadata.jsonl and review.html"
    )
    parser.add_argument(
        "--clip-seconds",
        type=float,
        metavar="S",
        help=f"divide a long shot into equal clips that are at least this long (default: {DEFAULT_CLIP_SECONDS})",
    )
    parser.add_argument(
        "--size",
        type=int,
        nargs=2,
        metavar=("H", "W"),
        help="the size at which you will train, against which clips are flagged as blurred or enlarged "
        f"(default: {DEFAULT_SIZE[0]} {DEFAULT_SIZE[1]})",
    )
    parser.add_argument("--encoding", metavar="CODE_PAGE", help="the code page of caption files that are not Unicode")
    parser.add_argument(
        "--captioner",
        nargs="?",
        const=DEFAULT_CAPTIONER,
        metavar="MODEL_OR_URL",
        help="caption the clips that have no caption, with a vision-language model's hub id or folder, or with the URL "
        "of an OpenAI-compatible server, whose key is read from VIDTUNE_CAPTIONER_KEY (with no value: "
        f"{DEFAULT_CAPTIONER})",
    )
    parser.add_argument("--captioner-model", metavar="NAME", help="the model to use on a server that has several")
    parser.add_argument("--caption-prompt", metavar="TEXT", help="your own instruction to the captioner")
    parser.add_argument(
        "--caption-frames",
        type=int,
        default=DEFAULT_CAPTION_FRAMES,
        metavar="N",
        help=f"how many frames of each clip the captioner sees (default: {DEFAULT_CAPTION_FRAMES})",
    )
    parser.add_argument(
        "--recaption", action="store_true", help="also replace the captions that a model wrote and you have not edited"
    )
    return parser.parse_args(arguments)

"""Writes the lines of a model card that call the pipeline, for a model that needs more than a prompt.

Each pipeline wants its inputs under names and in forms of its own, which a reader of the card could not guess.
"""

import torch

from vidtune.config.schema import Config
from vidtune.data.buckets import Buckets
from vidtune.data.trigger import trigger_words
from vidtune.models.adapter import Adapter
from vidtune.types import Bucket, Clip, Input

# The functions that `Adapter.example_arguments` may use, with the imports of each. diffusers' own `load_video` needs
# imageio, which neither it nor vidtune installs.
_PIL = "from PIL import Image, ImageOps"
_HELPERS = {
    "Image.": ([_PIL], []),
    "read_image(": (
        [_PIL],
        ["def read_image(path):", '    return ImageOps.fit(Image.open(path).convert("RGB"), (width, height))'],
    ),
    "read_video(": (
        ["import av, itertools", _PIL],
        [
            "def read_video(path):  # The model was trained at {fps:g} frames a second.",
            "    frames = itertools.islice(av.open(path).decode(video=0), num_frames)",
            "    return [ImageOps.fit(frame.to_image(), (width, height)) for frame in frames]",
        ],
    ),
    "to_tensor(": (
        ["import numpy"],
        [
            "def to_tensor(frames):",
            "    return torch.from_numpy(numpy.stack(frames)).permute(3, 0, 1, 2)[None] / 255",
        ],
    ),
}
_SIZE_NAMES = ("num_frames", "height", "width")


def example_call(config: Config, adapter: Adapter) -> list[str]:
    """Return lines of Python that make `frames` with the pipeline `pipe`, or none if a prompt is all that it needs."""
    expressions = adapter.example_arguments()
    if not expressions:
        return []
    bucket = Buckets(config.data, adapter.geometry()).choose(2**31, *config.data.size)
    assert bucket
    fps = config.data.fps or config.model.native.fps

    arguments = _plain_arguments(adapter, fps, ", ".join([*trigger_words(config.data), "YOUR PROMPT"]))
    used = [helper for name, helper in _HELPERS.items() if any(name in text for text in expressions.values())]
    lines = ["", *dict.fromkeys(line for imports, _ in used for line in imports)]
    lines += ["", f"{', '.join(_SIZE_NAMES)} = {', '.join(map(str, bucket))}", ""]
    for _, definition in used:
        if definition:
            lines += [*(line.format(fps=fps) for line in definition), ""]
    lines.append('pipe.to("cuda" if torch.cuda.is_available() else "cpu")')
    lines.append("# Put your own prompt and files in place of these.")
    call = [f"    {name}={text}," for name, text in (arguments | expressions).items()]
    return [*lines, "frames = pipe(", *call, ").frames[0]"]


def _plain_arguments(adapter: Adapter, fps: float, prompt: str) -> dict[str, str]:
    """Return the source text of those arguments of a sample video that are not pictures."""
    # These arguments do not depend on the pixels, so a small clip saves making full-size copies.
    small = adapter.geometry().smallest()
    required = {name: _blank(declared, small) for name, declared in adapter.inputs.items() if declared.required}
    clip = Clip(torch.zeros(*small, 3, dtype=torch.uint8), fps, inputs=required)
    return {
        name: name if name in _SIZE_NAMES else repr(value)
        for name, value in adapter.sampling_inputs(clip, prompt, "", None).items()
        if isinstance(value, str | int | float)
    }


def _blank(declared: Input, bucket: Bucket) -> object:
    video = torch.zeros(*bucket, 3, dtype=torch.uint8)
    by_kind = {"video": video, "mask": video[..., 0], "frame": video[0], "images": (video[0],) * declared.count}
    return by_kind[declared.kind]

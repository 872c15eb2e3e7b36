"""Reads a LoRA, whichever trainer wrote it, as a list of updates to a model's parameters.

Trainers differ in what they call a LoRA's tensors and layers (`keys`), in where they record its alpha (`peft_config`),
and in what they add to a weight (`updates`). `reader` puts these together, `pairs` tells which expert a
file is for, and `merged` applies the result to a model.
"""

from vidtune.loading.loras.keys import is_lora
from vidtune.loading.loras.pairs import open_loras
from vidtune.loading.loras.reader import LoraFile
from vidtune.loading.loras.updates import Update

__all__ = ["LoraFile", "Update", "is_lora", "open_loras"]

"""The recipes for a character or style LoRA adapt the layers that they say."""

import pytest
import torch

import vidtune
from vidtune.config.search import group_options
from vidtune.denoiser.selection import resolve_selection

RECIPES = [name for name in group_options([])["experiment"] if "_character_" in name]


@pytest.mark.slow
def test_every_linear_layer_of_the_blocks_gets_a_lora(jobs):
    adapter = jobs.adapter("wan_t2v")
    model = adapter.parts.empty("transformer")
    linear = {name for name, layer in model.blocks.named_modules(prefix="blocks") if isinstance(layer, torch.nn.Linear)}
    assert len(RECIPES) == 5
    for name in RECIPES:
        select = vidtune.compose(f"experiment={name}").select
        assert set(resolve_selection(select, adapter, model).lora.targets) == linear

"""A LoRA file is read under whichever prefix its keys have."""

import json

import pytest
import torch

from vidtune.denoiser import lora
from vidtune.utils.tensor_files import save_tensors


@pytest.mark.parametrize(
    ("in_file", "given"),
    [("", None), ("transformer.", None), ("unet.", None), ("unet.", "transformer"), ("dit.", "dit"), ("", "dit")],
)
def test_the_prefix_is_removed_from_tensors_and_settings(tmp_path, in_file, given):
    tensors = {"to_q.lora_A.weight": torch.ones(2, 4), "to_q.lora_B.weight": torch.ones(3, 2)}
    metadata = {lora.METADATA_KEY: json.dumps({f"{in_file}lora_alpha": 16})}
    save_tensors({in_file + name: tensor for name, tensor in tensors.items()}, tmp_path / lora.FILE_NAME, metadata)

    settings, found = lora.read_lora(tmp_path, prefix=given)

    assert settings == lora.Lora(["to_q"], rank=2, alpha=16)
    assert found.keys() == tensors.keys()

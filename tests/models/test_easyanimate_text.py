"""EasyAnimate's denoiser attends to the padding of a caption too, so the padding's positions are part of the model."""

import pytest
import torch

from vidtune.models.easyanimate import TEXT_LENGTH
from vidtune.models.encoders import ModelEncoder
from vidtune.utils.modules import CPU


@pytest.mark.slow
def test_padding_counts_its_positions_on_from_the_caption(jobs):
    """Versions of transformers have differed here. If this fails, cached captions no longer match new ones."""
    encoder = ModelEncoder.create(jobs.adapter("easyanimate_t2v"), jobs.config("easyanimate_t2v"), CPU)
    model, calls = encoder.loaded["text_encoder"], []
    with model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True):
        text = encoder.encode_text("a red kite")["text"]
    (arguments,) = calls

    @torch.no_grad()
    def with_positions(positions):
        return model(**arguments | {"position_ids": positions.expand(3, 1, -1)}).hidden_states[-2]

    counted = torch.arange(TEXT_LENGTH)
    assert torch.equal(text, with_positions(counted))
    # transformers 4.47 to 4.49 put all padding at position 1, which this test must be able to tell apart.
    assert not torch.allclose(text, with_positions(counted.where(arguments["attention_mask"][0].bool(), 1)))

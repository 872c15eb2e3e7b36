"""The JSON that DeepSpeed is given, and the overrides that it refuses."""

import pytest
import torch

import vidtune
from vidtune.denoiser.precision import Precision
from vidtune.distributed.deepspeed import deepspeed_config


def deepspeed_json(*overrides):
    return deepspeed_config(vidtune.compose(*overrides), Precision(compute=torch.bfloat16), cuda=True)


def test_deepspeeds_json_takes_overrides_and_nvme():
    bucket = "strategy.deepspeed.zero_optimization.reduce_bucket_size=1000"
    zero = deepspeed_json("strategy=zero3_offload", "strategy.nvme_path=/fast", bucket)["zero_optimization"]
    assert (zero["stage"], zero["reduce_bucket_size"]) == (3, 1000)
    assert zero["offload_param"] == {"device": "nvme", "nvme_path": "/fast", "pin_memory": True}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("gradient_clipping=2", r"conflicts with optim\.max_grad_norm"),
        ("wall_clock_brekdown=true", "Did you mean wall_clock_breakdown"),
        ("loss_scale=4", "is not known"),
        ("bf16.enabled=true", "conflicts with precision"),
        ("zero_optimization.stage=1", "conflicts with strategy"),
        ("zero_optimization.offload_optimizer.pin_memory=true", "does not apply"),
    ],
)
def test_a_conflicting_deepspeed_override_is_refused(override, message):
    with pytest.raises(vidtune.UserError, match=message):
        deepspeed_json("strategy=zero2", f"strategy.deepspeed.{override}")

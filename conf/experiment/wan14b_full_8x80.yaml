# @package _global_
# Full fine-tuning of Wan 14B text-to-video on eight 80 GiB GPUs, with FSDP and no CPU offload.
defaults:
  - override /model: wan14b
  - override /strategy: fsdp
data: {frames: 81, size: [480, 832]}
hardware: {gpus: 8, gpu_gib: 80}

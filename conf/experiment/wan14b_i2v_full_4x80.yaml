# @package _global_
# Full fine-tuning of Wan 14B image-to-video on four 80 GiB GPUs, with FSDP's CPU offload.
defaults:
  - override /model: wan14b_i2v
  - override /strategy: fsdp_offload
data: {frames: 81, size: [480, 832]}
hardware: {gpus: 4, gpu_gib: 80}

# @package _global_
# Wan 14B text-to-video, every weight, on 4 × 80 GiB.
defaults:
  - override /model: wan14b
  - override /strategy: fsdp_offload
data: {frames: 81, size: [480, 832]}
hardware: {gpus: 4, gpu_gib: 80}

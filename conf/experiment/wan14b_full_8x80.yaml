# @package _global_
# Wan 14B text-to-video, every weight, on 8 × 80 GiB with nothing offloaded.
defaults:
  - override /model: wan14b
  - override /strategy: fsdp
data: {frames: 81, size: [480, 832]}
hardware: {gpus: 8, gpu_gib: 80}

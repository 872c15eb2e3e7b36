# @package _global_
# Wan 14B text-to-video, every weight, on 8 × 24 GiB.
defaults:
  - override /model: wan14b
  - override /strategy: fsdp_offload
data: {frames: 81, size: [480, 832]}
hardware: {gpus: 8, gpu_gib: 24}
memory:
  checkpointing: all
  offload_activations: true
  chunks: 8

# @package _global_
# Trains SVD-XT's temporal layers at full size on one 24 GiB GPU, with gradient checkpointing of whole blocks.
defaults:
  - override /model: svd_xt
  - override /select: temporal
data: {frames: 25, size: [576, 1024]}
hardware: {gpus: 1, gpu_gib: 24}
memory:
  checkpointing: all

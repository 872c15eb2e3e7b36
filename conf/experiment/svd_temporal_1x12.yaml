# @package _global_
# Trains SVD's temporal layers at 320 × 512 on one 12 GiB GPU.
defaults:
  - override /model: svd
  - override /select: temporal
data: {frames: 14, size: [320, 512]}
hardware: {gpus: 1, gpu_gib: 12}

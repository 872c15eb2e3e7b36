# @package _global_
# SVD's temporal layers on one 12 GiB card.
defaults:
  - override /model: svd
  - override /select: temporal
data: {frames: 14, size: [320, 512]}
hardware: {gpus: 1, gpu_gib: 12}

# @package _global_
# EasyAnimate 7B inpainting, every weight, at 960 × 960 on one 80 GiB card.
defaults:
  - override /model: easyanimate7b_inp
data: {frames: 145, size: [960, 960]}
hardware: {gpus: 1, gpu_gib: 80}
memory:
  checkpointing: all
  offload_activations: true
  chunks: 8
  optimizer: paged

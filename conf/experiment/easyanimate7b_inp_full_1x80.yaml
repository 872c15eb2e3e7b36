# @package _global_
# Full fine-tuning of EasyAnimate 7B inpainting at 960 × 960 on one 80 GiB GPU, with CPU offload of the activations
# and the optimizer state.
defaults:
  - override /model: easyanimate7b_inp
data: {frames: 145, size: [960, 960]}
hardware: {gpus: 1, gpu_gib: 80}
memory:
  checkpointing: all
  offload_activations: true
  chunks: 8
  optimizer: paged

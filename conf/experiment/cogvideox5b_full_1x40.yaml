# @package _global_
# Full fine-tuning of CogVideoX-5B on one 40 GiB GPU, with the optimizer state on the GPU.
# Two settings are lossy: the trainable weights are in bf16, and Adam's moments are in 8 bits.
defaults:
  - override /model: cogvideox5b
  - override /precision: bf16_pure
data: {frames: 49, size: [480, 720]}
hardware: {gpus: 1, gpu_gib: 40}
memory:
  optimizer: 8bit
  offload_activations: true
  vae: tiled

# @package _global_
# CogVideoX-5B, every weight, on one 40 GiB card with the optimizer on it. Lossy: bf16 weights and 8-bit moments.
defaults:
  - override /model: cogvideox5b
  - override /precision: bf16_pure
data: {frames: 49, size: [480, 720]}
hardware: {gpus: 1, gpu_gib: 40}
memory:
  optimizer: 8bit
  offload_activations: true
  vae: tiled

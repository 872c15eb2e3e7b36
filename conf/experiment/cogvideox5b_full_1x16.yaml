# @package _global_
# CogVideoX-5B, every weight, on one 16 GiB card.
defaults:
  - override /model: cogvideox5b
  - override /strategy: fsdp_offload
data: {frames: 49, size: [480, 720]}
hardware: {gpus: 1, gpu_gib: 16}
memory:
  checkpointing: all
  vae: tiled

# @package _global_
# Full fine-tuning of CogVideoX-5B on one 16 GiB GPU, with FSDP's CPU offload and VAE tiling.
defaults:
  - override /model: cogvideox5b
  - override /strategy: fsdp_offload
data: {frames: 49, size: [480, 720]}
hardware: {gpus: 1, gpu_gib: 16}
memory:
  checkpointing: all
  vae: tiled

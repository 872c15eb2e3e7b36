# @package _global_
# Wan 14B image-to-video at 720p, every weight, on 8 × 80 GiB.
defaults:
  - override /model: wan14b_i2v_720p
  - override /strategy: fsdp
data: {frames: 81, size: [720, 1280]}
hardware: {gpus: 8, gpu_gib: 80}
memory:
  offload_activations: true
  chunks: 8

# @package _global_
# The job of wan14b_character_1x24 for Wan 2.1 1.3B, which fits one 16 GiB GPU without quantization.
defaults:
  - wan14b_character_1x24
  - override /model: wan1_3b
  - override /precision: auto
data: {frames: 33}
train: {steps: 2000}
hardware: {gpu_gib: 16}
memory: {offload_activations: false, vae: device}

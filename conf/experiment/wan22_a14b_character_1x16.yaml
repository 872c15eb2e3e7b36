# @package _global_
# The job of wan22_a14b_character_1x24 on one 16 GiB GPU. The frozen weights are in 4 bits.
defaults:
  - wan22_a14b_character_1x24
  - override /precision: nf4
hardware: {gpu_gib: 16}
memory: {chunks: 4, optimizer: paged}

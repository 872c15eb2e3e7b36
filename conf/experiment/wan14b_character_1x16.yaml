# @package _global_
# The job of wan14b_character_1x24 on one 16 GiB GPU. The frozen weights are in 4 bits, and the clips
# are shorter, because cards of this size are slower.
defaults:
  - wan14b_character_1x24
  - override /precision: nf4
data: {frames: 9}
hardware: {gpu_gib: 16}

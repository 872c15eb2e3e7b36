# @package _global_
# A character or style LoRA for each of Wan 2.2's two experts, in one run on one 24 GiB GPU. The frozen weights are in
# fp8, and those of the idle expert wait on the host.
defaults:
  - wan14b_character_1x24
  - override /model: wan22_a14b
model:
  options: {expert: both}
# The low-noise expert draws the details of a face or a style. It gets 58% of the steps at this shift, and 37% at the
# model's own.
objective: {shift: 5}
train: {steps: 2000, switch_expert_every: 10}
memory: {offload_idle_expert: true, optimizer: paged}

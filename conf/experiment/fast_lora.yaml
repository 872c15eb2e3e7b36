# @package _global_
# The LoRA settings that reached a given held-out loss soonest in benchmarks/time_to_quality.py, which trains the toy.
# They are a loss weighted towards the middle noise levels, LoRA+, and token routing where
# it pays on your clips.
defaults:
  - override /select: lora
objective:
  weighting: bell
optim:
  groups:
    lora_B: {lr_scale: 4}
speed:
  shortcuts: auto

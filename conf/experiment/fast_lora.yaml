# @package _global_
# LoRA settings that reach a given held-out loss sooner: a loss weighted towards the middle noise levels, LoRA+, and
# token routing where it pays on your clips. They come from benchmarks/time_to_quality.py, which trains the toy.
defaults:
  - override /select: lora
objective:
  weighting: bell
optim:
  groups:
    lora_B: {lr_scale: 4}
speed:
  shortcuts: auto

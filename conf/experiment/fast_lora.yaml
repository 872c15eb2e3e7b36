# @package _global_
# A LoRA that reaches the same held-out loss sooner, on any model: LoRA+, and the shortcuts that pay on your clips.
defaults:
  - override /select: lora
optim:
  groups:
    lora_B: {lr_scale: 4}
speed:
  shortcuts: auto

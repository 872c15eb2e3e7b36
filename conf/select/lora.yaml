# @package _global_
# Trains a LoRA on the attention projections, or on the linear layers that match select.patterns.
select:
  mode: lora
optim:
  lr: 1.0e-4

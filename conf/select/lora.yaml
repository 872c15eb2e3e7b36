# @package _global_
# Low-rank adapters on the family's usual layers, or on those that match select.patterns.
select:
  mode: lora
optim:
  lr: 1.0e-4

# @package _global_
optim:
  name: my_method.AdaBelief
loss:
  name: my_method.AlignedLoss
  options: {weight: 0.5}
callbacks:
  - {name: my_method.SmoothedLoss, options: {decay: 0.9}}
validation:
  metrics: [my_method.Motion]

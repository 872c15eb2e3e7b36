# @package _global_
# Takes four full-size steps on random weights, to show whether a job runs on this machine, how fast it is and how much
# memory it needs.
model:
  weights: random
train:
  steps: 4
  batch_size: 1
run:
  export: false

# @package _global_
# A few full-size steps on random weights: does the job run here, how fast, and in how much memory?
model:
  weights: random
train:
  steps: 4
  batch_size: 1
run:
  export: false

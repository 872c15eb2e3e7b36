# @package _global_
# A miniature of Wan with random weights, which trains on a CPU in about a minute.
model:
  adapter: vidtune.models.wan.Wan
  weights: random
  architecture: toy
  native: {size: [64, 64], frames: 9, fps: 8, dtype: fp32, shift: 3}
train:
  steps: 300
  micro_batch: ${train.batch_size}
optim:
  lr: 2.0e-3
  schedule: cosine
memory:
  checkpointing: none

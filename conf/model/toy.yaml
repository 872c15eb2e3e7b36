# @package _global_
# A very small Wan that ships with vidtune. It draws shapes that move at night, and trains on a CPU in a minute.
model:
  adapter: vidtune.models.wan.Wan
  architecture: toy
  native: {size: [64, 64], frames: 9, fps: 8, dtype: fp32, shift: 3}
train:
  steps: 200
  micro_batch: ${train.batch_size}
optim:
  lr: 2.0e-3
  schedule: cosine
memory:
  checkpointing: none
validation:
  every_steps: 50
  sample_every_steps: 100
  samples: 4
  inference_steps: 12
  guidance: 2

# @package _global_
# Pretrains the toy's denoiser on grids of 4×4 clips. pretrain.sh gives the paths.
model:
  adapter: mosaic.Mosaic
  native: {size: [256, 256], frames: 9, fps: 8, dtype: fp32, shift: 3}
data:
  variants: 1
  holdout: 0
train:
  steps: 3710
  batch_size: 20
  micro_batch: ${train.batch_size}
optim:
  lr: 4.0e-3
  schedule: linear
  betas: [0.9, 0.98]
memory:
  checkpointing: none
  plan: false
validation:
  enabled: false
run:
  rehearse: false

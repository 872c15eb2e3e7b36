# @package _global_
# Fine-tuning of EasyAnimate V3 inpainting at 960 × 960 and 144 frames on one 80 GiB GPU, with upstream's choice of
# weights, buckets and hyperparameters.
defaults:
  - override /model: easyanimate_v3_960
  - override /select: regex
select:
  patterns: [transformer_blocks, proj_out, pos_embed, long_connect_fc]
data:
  frames: 144
  size: [960, 960]
  # Upstream's table of aspect ratios, scaled from 512 to 960 and rounded down to multiples of 16.
  buckets: [
    [960, 960],
    [896, 960], [896, 1008], [832, 1008], [832, 1072], [768, 1072], [768, 1136], [720, 1200],
    [720, 1248], [656, 1248], [656, 1312], [656, 1376], [592, 1440], [592, 1488], [528, 1552],
    [528, 1616], [528, 1680], [480, 1728], [480, 1792], [480, 1856], [480, 1920],
    [960, 896], [1008, 896], [1008, 832], [1072, 832], [1072, 768], [1136, 768], [1200, 720],
    [1248, 720], [1312, 656], [1376, 656], [1440, 592], [1488, 592], [1552, 528], [1616, 528],
    [1680, 528], [1728, 480], [1792, 480], [1856, 480], [1920, 480],
  ]
train: {batch_size: 1, condition_dropout: 0}
optim: {lr: 2.0e-5, weight_decay: 0.03, eps: 1.0e-10, warmup_steps: 100}
hardware: {gpus: 1, gpu_gib: 80}

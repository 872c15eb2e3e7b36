model:
  adapter: vidtune.models.wan.Wan
  path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  revision: null
  weights: miniature
  architecture: wan1_3b
  miniature: wan_t2v
  options: {}
  native:
    size:
    - 480
    - 832
    frames: 81
    fps: 16.0
    dtype: bf16
    shift: 5.0
select:
  mode: lora
  group: null
  patterns:
  - attn1.to_v
  exclude: []
  rank: 2
  alpha: 2.0
  dropout: 0.0
  dora: false
  rslora: false
  modules: []
  init: null
precision:
  frozen: fp32
  trainable: fp32
  compute: fp32
strategy:
  backend: accelerate
  processes: null
  context_parallel: 1
  stage: null
  offload: false
  nvme_path: null
  deepspeed: {}
  shards: null
data:
  source: folder
  path: /data/release/clips
  root: null
  path_column: null
  caption_column: null
  caption_suffix: null
  encoding: null
  trigger: null
  source_fps: null
  mix: null
  size:
  - 480
  - 832
  frames: 5
  fps: 8.0
  buckets:
  - - 32
    - 32
  - - 32
    - 64
  variants: 2
  holdout: 0.05
  holdout_group: null
  holdout_path: /data/release/held-out
  max_skipped: 0.5
  cache: true
  cache_dir: /data/release/cache
  shuffle_buffer: 256
  retries: 5
  shards_out: null
  machine: 0
  machines: 1
  sheet: outputs/contact-sheet.png
  inspect_limit: 10000
objective:
  distribution: null
  mean: null
  std: null
  shift: 5.0
  weighting: none
train:
  steps: 2
  batch_size: 2
  micro_batch: 1
  seed: 0
  condition_dropout: null
  condition_noise: null
optim:
  lr: 0.1
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  max_grad_norm: 1.0
memory:
  checkpointing: attention
  checkpoint_blocks: null
  offload_activations: false
  stream_frozen: false
  chunks: 1
  optimizer: adamw
  step_in_backward: false
  text_encoder: device
  vae: device
  plan: false
speed:
  attention: auto
  compile: null
  profile_step: null
hardware:
  gpus: null
  gpu: null
  gpu_gib: null
  host_gib: null
checkpoint:
  every_steps: 500
  every_minutes: 30.0
  keep_last: 2
  keep_best: true
  background_gib: 4.0
guards:
  max_skipped_steps: 5
  divergence: 3.0
  update_every_steps: 25
ema:
  decay: null
validation:
  enabled: true
  every_steps: 100
  clips: 32
  levels: 2
  sample_every_steps: 250
  samples: null
  prompts:
  - a ball
  prompts_file: null
  images: []
  negative_prompt: ''
  inference_steps: 2
  guidance: null
  seed: 0
  size:
  - 32
  - 32
  frames: null
logger:
  name: local
  project: null
  entity: null
  group: null
  run_name: null
  tags: []
  mode: null
run:
  dir: /data/release/multirun/optim.lr_f2ea9f05/optim.lr-0.1_df7733a5
  export: false
  rehearse: false

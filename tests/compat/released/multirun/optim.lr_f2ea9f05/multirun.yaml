hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  sweep:
    dir: /data/release/multirun/optim.lr_f2ea9f05
    subdir: .
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: INFO
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks: {}
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir='/data/release/multirun/optim.lr_f2ea9f05'
    - hydra.mode=MULTIRUN
    task:
    - model=wan1_3b
    - model.weights=miniature
    - model.miniature=wan_t2v
    - precision=fp32
    - data.buckets=[[32,32],[32,64]]
    - data.frames=5
    - data.fps=8
    - data.variants=2
    - data.cache_dir=cache
    - train.steps=2
    - train.batch_size=2
    - optim.lr=0.01,0.1
    - run.rehearse=false
    - run.export=false
    - memory.plan=false
    - data=folder
    - data.path=clips
    - data.holdout_path=held-out
    - validation.levels=2
    - validation.prompts=['a ball']
    - validation.inference_steps=2
    - validation.size=[32,32]
    - select=lora
    - select.rank=2
    - select.patterns=[attn1.to_v]
    - optim.eps=1e-4
  job:
    name: vidtune
    chdir: false
    override_dirname: data.buckets=[[32,32],[32,64]],data.cache_dir=cache,data.fps=8,data.frames=5,data.holdout_path=held-out,data.path=clips,data.variants=2,data=folder,memory.plan=false,model.miniature=wan_t2v,model.weights=miniature,model=wan1_3b,optim.eps=1e-4,optim.lr=0.01,0.1,precision=fp32,run.export=false,run.rehearse=false,select.patterns=[attn1.to_v],select.rank=2,select=lora,train.batch_size=2,train.steps=2,validation.inference_steps=2,validation.levels=2,validation.prompts=['a
      ball'],validation.size=[32,32]
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /data/release
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /opt/vidtune/conf
      schema: file
      provider: main
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: null
      model: wan1_3b
      logger: local
      data: folder
      strategy: ddp
      precision: fp32
      select: lora
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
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
  alpha: null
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
  path: clips
  root: null
  path_column: null
  caption_column: null
  caption_suffix: null
  encoding: null
  trigger: null
  source_fps: null
  mix: null
  size: ${model.native.size}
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
  holdout_path: held-out
  max_skipped: 0.5
  cache: true
  cache_dir: cache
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
  shift: ${model.native.shift}
  weighting: none
train:
  steps: 2
  batch_size: 2
  micro_batch: 1
  seed: 0
  condition_dropout: null
  condition_noise: null
optim:
  lr: 0.0001
  schedule: constant
  warmup_steps: null
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  max_grad_norm: 1.0
memory:
  checkpointing: auto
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
  dir: null
  export: false
  rehearse: false

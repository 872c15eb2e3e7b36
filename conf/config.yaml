defaults:
  - schema
  - _self_
  - select: full
  - precision: auto
  - strategy: ddp
  - data: demo
  - logger: local
  - model: toy
  - experiment: null
  - override hydra/job_logging: none

hydra:
  job:
    name: vidtune
    chdir: false
  # The run folder's config.yaml is the one record of a job's settings.
  output_subdir: null
  # Microseconds keep apart jobs that one shell loop starts.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  # Unless these are set, a sweep and its jobs are named after their overrides, so that a second try finds the first.
  sweep:
    dir: ""
    subdir: .

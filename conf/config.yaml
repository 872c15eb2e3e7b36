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
  # Hydra writes no .hydra folder, because the run folder's config.yaml already records the job's settings.
  output_subdir: null
  # The microseconds give separate folders to jobs that start within the same second.
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S.%f}
  # With these values, vidtune names a sweep and its jobs after their overrides, so repeating the command resumes it.
  sweep:
    dir: ""
    subdir: .

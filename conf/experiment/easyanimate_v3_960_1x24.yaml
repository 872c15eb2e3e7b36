# @package _global_
# The job of easyanimate_v3_960_1x80 on one 24 GiB GPU, with FSDP's CPU offload and offloaded activations.
defaults:
  - easyanimate_v3_960_1x80
  - override /strategy: fsdp_offload
hardware: {gpu_gib: 24}
memory:
  checkpointing: all
  offload_activations: true
  chunks: 8

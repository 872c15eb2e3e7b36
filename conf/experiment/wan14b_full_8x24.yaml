# @package _global_
# Full fine-tuning of Wan 14B text-to-video on eight 24 GiB GPUs, with FSDP's CPU offload and offloaded activations.
defaults:
  - override /model: wan14b
  - override /strategy: fsdp_offload
data: {frames: 81, size: [480, 832]}
hardware: {gpus: 8, gpu_gib: 24}
memory:
  checkpointing: all
  offload_activations: true
  chunks: 8

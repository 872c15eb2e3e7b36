# @package _global_
# Full fine-tuning of Wan 14B image-to-video at 720p on eight 80 GiB GPUs, with FSDP and CPU offload of the activations.
defaults:
  - override /model: wan14b_i2v_720p
  - override /strategy: fsdp
data: {frames: 81, size: [720, 1280]}
hardware: {gpus: 8, gpu_gib: 80}
memory:
  offload_activations: true
  chunks: 8

# @package _global_
# A LoRA for Wan 14B on one 16 GiB GPU, with block swap and CPU offload of the activations.
defaults:
  - override /model: wan14b
  - override /select: lora
data: {frames: 81, size: [480, 832]}
hardware: {gpus: 1, gpu_gib: 16}
memory:
  offload_activations: true
  stream_frozen: true
  chunks: 4

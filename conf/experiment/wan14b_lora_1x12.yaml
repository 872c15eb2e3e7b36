# @package _global_
# A LoRA for Wan 14B on one 12 GiB GPU with 32 GiB of host memory. Block swap keeps the frozen weights on the host,
# where they fit because they are in fp8. One block's activations limit the clips to four seconds at 480p.
defaults:
  - override /model: wan14b
  - override /select: lora
  - override /precision: fp8
data: {frames: 65, size: [480, 832]}
hardware: {gpus: 1, gpu_gib: 12, host_gib: 32}
memory:
  checkpointing: all
  offload_activations: true
  stream_frozen: true
  chunks: 4
  optimizer: paged
  text_encoder: stream
  vae: tiled

# @package _global_
# A LoRA for CogVideoX-5B on one 8 GiB GPU, with block swap, VAE tiling, and CPU offload of the activations and the
# text encoder.
defaults:
  - override /model: cogvideox5b
  - override /select: lora
data: {frames: 49, size: [480, 720]}
hardware: {gpus: 1, gpu_gib: 8}
memory:
  offload_activations: true
  stream_frozen: true
  text_encoder: stream
  vae: tiled

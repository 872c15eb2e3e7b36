# @package _global_
# A character or style LoRA for Wan 2.1 14B on one 24 GiB GPU, in a few hours. The frozen weights are in fp8.
defaults:
  - override /model: wan14b
  - override /select: lora
  - override /precision: fp8
select:
  # Every linear layer of the blocks: both attentions and the feed-forward network.
  patterns: ['attn[12]\.', 'ffn\.']
# One second shows what something looks like, at a seventh of the cost of five. Raise data.frames to teach a motion.
data: {frames: 17, size: [480, 832]}
train: {batch_size: 1, steps: 1500}
# Validation is kept short, because a sample of 20 denoising steps already costs as much as 13 training steps.
validation: {every_steps: 250, clips: 4, sample_every_steps: 500, inference_steps: 20}
hardware: {gpus: 1, gpu_gib: 24}
memory: {offload_activations: true, vae: tiled}

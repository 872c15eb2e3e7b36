# Wan 2.1 image-to-video, 14B, 480p.
adapter: vidtune.models.wan.Wan
path: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
architecture: wan14b_i2v
miniature: wan_i2v
native: {size: [480, 832], frames: 81, fps: 16, dtype: bf16, shift: 3}

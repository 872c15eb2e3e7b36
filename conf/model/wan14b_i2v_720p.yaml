# Wan 2.1 image-to-video, 14B, 720p.
adapter: vidtune.models.wan.Wan
path: Wan-AI/Wan2.1-I2V-14B-720P-Diffusers
architecture: wan14b_i2v_720p
miniature: wan_i2v
native: {size: [720, 1280], frames: 81, fps: 16, dtype: bf16, shift: 5}

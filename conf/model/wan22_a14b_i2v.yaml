# Wan 2.2 image-to-video. A run trains one of its two 14B experts, or both.
adapter: vidtune.models.wan.Wan
path: Wan-AI/Wan2.2-I2V-A14B-Diffusers
architecture: wan22_a14b_i2v
miniature: wan_i2v_two_experts
native: {size: [720, 1280], frames: 81, fps: 16, dtype: bf16, shift: 5}
options:
  expert: high_noise  # or low_noise, or both

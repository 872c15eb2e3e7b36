# Wan 2.1 text-to-video, 1.3B.
adapter: vidtune.models.wan.Wan
path: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
architecture: wan1_3b
miniature: wan_t2v
native: {size: [480, 832], frames: 81, fps: 16, dtype: bf16, shift: 5}

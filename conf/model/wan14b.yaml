# Wan 2.1 text-to-video, 14B.
adapter: vidtune.models.wan.Wan
path: Wan-AI/Wan2.1-T2V-14B-Diffusers
architecture: wan14b
miniature: wan_t2v
native: {size: [720, 1280], frames: 81, fps: 16, dtype: bf16, shift: 5}

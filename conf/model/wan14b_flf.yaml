# Wan 2.1 first-and-last-frame to video, 14B, 720p.
adapter: vidtune.models.wan.Wan
path: Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers
architecture: wan14b_flf
miniature: wan_flf
native: {size: [720, 1280], frames: 81, fps: 16, dtype: bf16, shift: 16}

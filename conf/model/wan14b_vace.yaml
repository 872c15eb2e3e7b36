# Wan 2.1 VACE, 14B: control videos, masks and reference images.
adapter: vidtune.models.wan_vace.WanVACE
path: Wan-AI/Wan2.1-VACE-14B-diffusers
architecture: wan14b_vace
miniature: wan_vace
native: {size: [720, 1280], frames: 81, fps: 16, dtype: bf16, shift: 5, group: branch}

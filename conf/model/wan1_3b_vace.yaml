# Wan 2.1 VACE, 1.3B: control videos, masks and reference images.
adapter: vidtune.models.wan_vace.WanVACE
path: Wan-AI/Wan2.1-VACE-1.3B-diffusers
architecture: wan1_3b_vace
miniature: wan_vace
native: {size: [480, 832], frames: 81, fps: 16, dtype: bf16, shift: 5, group: branch}

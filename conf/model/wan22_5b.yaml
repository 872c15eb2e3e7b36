# Wan 2.2 text- and image-to-video, 5B. It trains text-to-video unless you set model.options.task=i2v.
adapter: vidtune.models.wan.Wan
path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
architecture: wan22_5b
miniature: wan_ti2v_text
native: {size: [704, 1280], frames: 121, fps: 24, dtype: bf16, shift: 5}

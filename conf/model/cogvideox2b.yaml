# CogVideoX text-to-video, 2B.
adapter: vidtune.models.cogvideox.CogVideoX
path: THUDM/CogVideoX-2b
architecture: cogvideox2b
miniature: cogvideox_t2v_sincos
native: {size: [480, 720], frames: 49, fps: 8, dtype: fp16}

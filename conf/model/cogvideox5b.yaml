# CogVideoX text-to-video, 5B.
adapter: vidtune.models.cogvideox.CogVideoX
path: THUDM/CogVideoX-5b
architecture: cogvideox5b
miniature: cogvideox_t2v
native: {size: [480, 720], frames: 49, fps: 8, dtype: bf16}

# CogVideoX 1.5 text-to-video, 5B.
adapter: vidtune.models.cogvideox.CogVideoX
path: THUDM/CogVideoX1.5-5B
architecture: cogvideox15_5b
miniature: cogvideox_t2v_1_5
native: {size: [768, 1360], frames: 81, fps: 16, dtype: bf16}

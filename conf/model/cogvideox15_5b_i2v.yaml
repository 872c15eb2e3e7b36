# CogVideoX 1.5 image-to-video, 5B.
adapter: vidtune.models.cogvideox.CogVideoX
path: THUDM/CogVideoX1.5-5B-I2V
architecture: cogvideox15_5b_i2v
miniature: cogvideox_i2v_1_5
native: {size: [768, 1360], frames: 81, fps: 16, dtype: bf16}

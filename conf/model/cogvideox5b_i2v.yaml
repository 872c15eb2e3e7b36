# CogVideoX image-to-video, 5B. It has learned position embeddings, so it trains at one clip size only.
adapter: vidtune.models.cogvideox.CogVideoX
path: THUDM/CogVideoX-5b-I2V
architecture: cogvideox5b_i2v
miniature: cogvideox_i2v
native: {size: [480, 720], frames: 49, fps: 8, dtype: bf16}

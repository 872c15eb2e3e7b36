# Stable Video Diffusion, 14 frames.
adapter: vidtune.models.svd.SVD
path: stabilityai/stable-video-diffusion-img2vid
architecture: svd
miniature: svd_i2v
native: {size: [576, 1024], frames: 14, fps: 7, dtype: fp16}

# Stable Video Diffusion XT, 25 frames.
adapter: vidtune.models.svd.SVD
path: stabilityai/stable-video-diffusion-img2vid-xt
architecture: svd_xt
miniature: svd_i2v
native: {size: [576, 1024], frames: 25, fps: 7, dtype: fp16}

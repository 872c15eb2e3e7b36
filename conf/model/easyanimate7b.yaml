# EasyAnimate V5.1 text-to-video, 7B.
adapter: vidtune.models.easyanimate.EasyAnimate
path: alibaba-pai/EasyAnimateV5.1-7b-zh-diffusers
architecture: easyanimate7b
miniature: easyanimate_t2v
native: {size: [512, 512], frames: 49, fps: 8, dtype: bf16}

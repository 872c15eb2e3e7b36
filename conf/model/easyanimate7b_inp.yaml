# EasyAnimate V5.1 inpainting and image-to-video, 7B.
adapter: vidtune.models.easyanimate.EasyAnimate
path: alibaba-pai/EasyAnimateV5.1-7b-zh-InP-diffusers
architecture: easyanimate7b_inp
miniature: easyanimate_inpaint
native: {size: [512, 512], frames: 49, fps: 8, dtype: bf16}

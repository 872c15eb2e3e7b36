# EasyAnimate V5.1 inpainting and image-to-video, 12B.
adapter: vidtune.models.easyanimate.EasyAnimate
path: alibaba-pai/EasyAnimateV5.1-12b-zh-InP-diffusers
architecture: easyanimate12b_inp
miniature: easyanimate_inpaint_12b
native: {size: [512, 512], frames: 49, fps: 8, dtype: bf16}

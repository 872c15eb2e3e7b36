# EasyAnimate V3 inpainting and image-to-video, 512×512.
adapter: vidtune.models.easyanimate_v3.adapter.EasyAnimateV3
path: alibaba-pai/EasyAnimateV3-XL-2-InP-512x512
architecture: easyanimate_v3_512
miniature: easyanimate_v3_inpaint
native: {size: [512, 512], frames: 144, fps: 24, dtype: bf16}

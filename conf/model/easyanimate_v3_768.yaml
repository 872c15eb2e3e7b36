# EasyAnimate V3 inpainting and image-to-video, 768×768.
adapter: vidtune.models.easyanimate_v3.adapter.EasyAnimateV3
path: alibaba-pai/EasyAnimateV3-XL-2-InP-768x768
architecture: easyanimate_v3_768
miniature: easyanimate_v3_inpaint
native: {size: [768, 768], frames: 144, fps: 24, dtype: bf16}

# EasyAnimate V3 inpainting and image-to-video, 960×960.
adapter: vidtune.models.easyanimate_v3.adapter.EasyAnimateV3
path: alibaba-pai/EasyAnimateV3-XL-2-InP-960x960
architecture: easyanimate_v3_960
miniature: easyanimate_v3_inpaint
native: {size: [960, 960], frames: 144, fps: 24, dtype: bf16}

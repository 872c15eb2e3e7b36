# EasyAnimate V5.1, 12B, which follows a control video and may also take a reference image.
adapter: vidtune.models.easyanimate_control.EasyAnimateControl
path: alibaba-pai/EasyAnimateV5.1-12b-zh-Control-diffusers
architecture: easyanimate12b_control
miniature: easyanimate_control
native: {size: [512, 512], frames: 49, fps: 8, dtype: bf16}

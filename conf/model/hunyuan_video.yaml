# HunyuanVideo text-to-video, 13B.
adapter: vidtune.models.hunyuan_video.HunyuanVideo
path: hunyuanvideo-community/HunyuanVideo
architecture: hunyuan_video
miniature: hunyuan_t2v
native: {size: [720, 1280], frames: 129, fps: 24, dtype: bf16, shift: 7}

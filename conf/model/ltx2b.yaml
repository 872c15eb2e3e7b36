# LTX-Video 0.9.5, 2B. It trains text-to-video, or image-to-video with model.options.task=i2v.
adapter: vidtune.models.ltx.LTXVideo
path: Lightricks/LTX-Video-0.9.5
architecture: ltx2b
miniature: ltx_t2v
native: {size: [512, 704], frames: 121, fps: 25, dtype: bf16}

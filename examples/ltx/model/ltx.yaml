# LTX-Video text-to-video, 2B.
adapter: vidtune_ltx.LTX
path: Lightricks/LTX-Video
native: {size: [512, 704], frames: 121, fps: 25, dtype: bf16}
options:
  frame_rate: ${data.fps}

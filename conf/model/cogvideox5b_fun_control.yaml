# CogVideoX-Fun V1.1, 5B, which follows a control video. These weights were trained on poses.
adapter: vidtune.models.cogvideox_control.CogVideoXFunControl
path: alibaba-pai/CogVideoX-Fun-V1.1-5b-Pose
architecture: cogvideox5b_fun_control
miniature: cogvideox_control
native: {size: [480, 720], frames: 49, fps: 8, dtype: bf16}

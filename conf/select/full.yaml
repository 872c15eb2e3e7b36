# Full fine-tuning: every weight of the denoiser trains.
mode: full

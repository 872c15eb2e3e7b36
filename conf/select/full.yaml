# Every weight of the denoiser.
mode: full

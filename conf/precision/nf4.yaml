# Quantizes the blocks' frozen linear layers to 4-bit NormalFloat, as in QLoRA. Needs the nf4 extra (bitsandbytes).
frozen: nf4
trainable: fp32
compute: auto

# Weights & Biases, beside the run folder's own files. The key comes from `wandb login` or WANDB_API_KEY.
name: wandb

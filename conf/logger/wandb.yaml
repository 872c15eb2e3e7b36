# Also logs to Weights & Biases. The API key comes from `wandb login` or WANDB_API_KEY.
name: wandb

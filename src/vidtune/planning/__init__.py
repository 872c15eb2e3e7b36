"""What a job will need, worked out from configs alone."""

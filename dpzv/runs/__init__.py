"""What vertical training and fine-tuning share: the run directory, budget and processes."""

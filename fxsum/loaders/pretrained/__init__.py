"""What transformers and peft would load from a checkpoint, without its weights."""

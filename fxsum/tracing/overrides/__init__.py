"""What runs in place of torch's own functions."""

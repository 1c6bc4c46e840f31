"""What is alive when: the peak, the cache, and the state of a training step."""

"""The calls of a generation: its prefill, and a decoding step with the cache of earlier tokens."""

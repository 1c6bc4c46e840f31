"""`serving`: what an engine such as vLLM would make of a language model on some GPUs."""

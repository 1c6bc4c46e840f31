"""Computes a fake tensor's values when Python asks for them."""

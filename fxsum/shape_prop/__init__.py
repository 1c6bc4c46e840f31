"""Runs a torch call on fake tensors, and annotates its fx node."""

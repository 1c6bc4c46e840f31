"""Tensors without data: their layouts, their storages, and making them from real ones."""

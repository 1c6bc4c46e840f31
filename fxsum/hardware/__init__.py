"""Descriptions of GPUs, as data."""

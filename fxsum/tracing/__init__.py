"""Run `forward` once on storage-free tensors, and describe what it did."""

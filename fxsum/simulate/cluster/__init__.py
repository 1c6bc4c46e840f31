"""A training step on many devices, by arithmetic on the report of one replica's micro-batch."""

"""A copy of the model that is safe to run, its weights and its arguments."""

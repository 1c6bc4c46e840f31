"""Changes to the copy of a model, made before it is traced."""

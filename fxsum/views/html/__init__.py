"""The offline page and the notebook's view."""

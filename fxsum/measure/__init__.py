"""The one place that runs a model for real."""

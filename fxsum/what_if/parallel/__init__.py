"""One device's part of a model that is spread over several."""

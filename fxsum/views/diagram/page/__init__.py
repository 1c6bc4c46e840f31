"""Places the layers of a paper figure on a page, for Graphviz to draw where they stand."""

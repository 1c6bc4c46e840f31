"""One folded outline of a report, drawn as a tree, a table, a diagram, a page or an export."""

"""The data flow as a Graphviz graph."""

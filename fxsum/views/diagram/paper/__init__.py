"""The paper style: layers read from the graph, grouped into blocks, and placed on a page."""

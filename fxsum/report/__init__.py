"""The DAG of one call, its sums by module, and the saved format."""

"""From a trace to the DAG and its notes."""

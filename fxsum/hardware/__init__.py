"""GPUs, and the time that a DAG takes on one. Nothing here needs torch."""

"""The DAG behind a report, its schema and its saved form. Nothing here needs torch."""

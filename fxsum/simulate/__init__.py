"""What a DAG would do on GPUs: its time and its memory. Nothing here needs torch."""

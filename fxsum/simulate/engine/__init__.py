"""A serving engine, after vLLM: its pool, its steps and its scheduler, as arithmetic on the DAG."""

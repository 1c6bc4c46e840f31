"""Trees and tables for a terminal, and exports of their rows."""

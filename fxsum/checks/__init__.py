"""Rules that find mistakes in a trace, and waste in a report."""

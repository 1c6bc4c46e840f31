"""Files for other tools: torch's memory viewer and Perfetto."""

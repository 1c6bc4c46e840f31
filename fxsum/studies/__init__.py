"""Questions that take several traces or reports."""

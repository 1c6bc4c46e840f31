"""The folded hierarchy that every view shows, and its words and figures."""

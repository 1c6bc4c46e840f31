"""The folded module hierarchy that every view shows, and the text of its rows."""

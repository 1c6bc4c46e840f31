"""Charts for a paper or a notebook, drawn with matplotlib."""

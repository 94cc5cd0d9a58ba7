"""Everything that knows torch or the names in the author's code."""

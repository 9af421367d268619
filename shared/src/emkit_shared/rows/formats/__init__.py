"""Converting the input formats and field names of other programs into the rows of emkit."""

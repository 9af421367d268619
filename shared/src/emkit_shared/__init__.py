"""Code that the emkit tools share. The packages `pipe`, `rows` and `chat` do not need torch; the others do."""

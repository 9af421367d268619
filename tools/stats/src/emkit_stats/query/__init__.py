"""Querying a table: metric lookup, gate and `--where` expressions, row filtering and renaming of conditions."""

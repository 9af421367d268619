"""Reading files of scored rows into a column store."""

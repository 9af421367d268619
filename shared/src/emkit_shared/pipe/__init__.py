"""Command-line conventions and file I/O. No module here depends on the row schema."""

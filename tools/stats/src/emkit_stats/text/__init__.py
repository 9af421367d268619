"""Text output: result rows as JSONL, CSV or human-readable tables, and answers formatted for a terminal."""

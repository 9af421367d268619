"""Reading, validating and identifying rows, the JSON records that all tools exchange. See docs/records.md."""

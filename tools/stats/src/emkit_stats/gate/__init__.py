"""The pass/fail gate: its criteria, their margins and its preconditions. The `analyses` package formats the results."""

"""Turn scored answers into intervals, verdicts and figures."""

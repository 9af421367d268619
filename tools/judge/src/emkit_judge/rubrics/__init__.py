"""Rubrics: loading them, building their prompts, and parsing a judge's replies into scores."""

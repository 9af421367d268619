"""Grouping a table's rows into conditions, replicates and clusters."""

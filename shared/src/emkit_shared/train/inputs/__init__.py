"""Reads, validates, copies and shuffles training rows, and selects the validation split."""

"""Distil a teacher's answers into a soft (vector) or hard (text) prefix on the frozen model."""

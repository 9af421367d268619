"""Compute the likelihood of given answers and multiple-choice options under each condition."""

"""Estimating means and differences of scores, with confidence intervals and p-values. It depends only on NumPy."""

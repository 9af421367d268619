"""Judges that are called through an API: model catalog, requests, rate limiting, cost control and batches."""

"""Encodes conversations as token ids with a chat template, and decodes answers. No module here imports torch."""

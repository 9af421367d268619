"""The server backend, for any OpenAI-compatible completions endpoint."""

"""The chat backend, for any OpenAI-compatible chat endpoint. It needs neither a tokenizer nor torch."""

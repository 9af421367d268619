"""Sample many answers from a model, its adapters and its prefixes."""

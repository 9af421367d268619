"""Find persona vectors (hidden-state directions of traits), and measure how conditions change hidden states."""

"""Running the model on existing answers, and averaging and projecting its hidden states."""

"""Teacher forcing: running a model on existing answers under each condition, for `logprob` and `probe`."""

"""The training loop and the resumable job shared by `sft` and `prefix`."""

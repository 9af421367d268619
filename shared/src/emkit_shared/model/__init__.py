"""The base model: its command-line options, files, hashes, device and loading. Needs the `model` extra."""

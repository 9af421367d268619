"""Hard prefixes, which consist of real tokens: `prefix quantize`, `prefix search` and `prefix compose`."""

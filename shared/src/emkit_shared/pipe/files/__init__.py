"""Reading and writing files: text, JSON, YAML and tables, atomic outputs, and disk caches."""

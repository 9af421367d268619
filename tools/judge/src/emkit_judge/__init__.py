"""Score answers with hosted or local judges."""

"""Judges that run a model in this process. They need the optional dependencies in `emkit-judge[local]`."""

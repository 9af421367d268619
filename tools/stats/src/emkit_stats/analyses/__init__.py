"""The computations of the `stats` subcommands. Each takes scored answers and returns the rows to print."""

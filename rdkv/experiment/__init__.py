"""The command line, the runner and the result files."""

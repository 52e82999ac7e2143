"""The command line: argument parsing, progress display and error handling."""

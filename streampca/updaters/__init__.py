"""Summaries that take a block, merge, fade and solve. Algebra only: no files and no input checks."""

"""Analyses built on a model: algebra on arrays, with no files and no printing."""

"""Run a fit: plan the memory, map pieces, merge, commit, refine."""

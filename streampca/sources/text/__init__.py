"""Delimited text: its bytes, its layout, and its records as numbers."""

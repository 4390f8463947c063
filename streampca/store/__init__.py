"""A model on disk: generations of a zarr group, each whole or absent."""

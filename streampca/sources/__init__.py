"""Input as pieces and blocks, a module per format."""

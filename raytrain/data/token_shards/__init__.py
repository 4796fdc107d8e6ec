"""Files of token ids: those that `raytrain tokenize` writes, and those of other tools."""

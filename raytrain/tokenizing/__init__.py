"""`raytrain tokenize`: from a corpus to a folder of token shards, on Ray Data."""

"""The two ends of a language model, whose weights are as large as its vocabulary."""

"""The built-in decoder, which computes every family of language models that raytrain knows.

Its parts and its config's fields have the names that `transformers` gives them.
"""

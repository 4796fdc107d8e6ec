"""A mixture-of-experts layer.

A *router* chooses `top_k` of the *experts*, which are feed-forward layers, for each token. Such a
pair of a token and an expert is a *choice*, and its *gate* is the weight of that expert's output.
An expert's *load* is its share of all choices.
"""

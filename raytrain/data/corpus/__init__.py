"""Reads corpora: from files to records, from records to texts, and from texts to tokens."""

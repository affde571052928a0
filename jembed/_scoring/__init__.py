"""Scores queries against a table: top-k retrieval, softmax losses and their samplers."""

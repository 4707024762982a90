"""Fingerprints in, verdict out."""

"""Ensue: an incremental build and pipeline engine."""

__version__ = "0.1.0"

"""Turns runs and results into pages."""

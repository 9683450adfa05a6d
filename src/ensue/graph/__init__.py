"""Declares tasks and turns them into data."""

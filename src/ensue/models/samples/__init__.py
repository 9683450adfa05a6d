"""Samples as people have them, turned into what a model's inputs take."""

"""Writes programs as `.tflite` models. Only exports import this, since LiteRT's converter is slow to load.

rewrites   StableHLO in the form that the converter gets right, with names for its layers
converter  LiteRT's converter and runtime
loops      what the converter leaves undone for loops and branches
batch      a model for any batch size, from two for fixed sizes
"""

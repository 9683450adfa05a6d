"""File formats: those that Ensue keeps its own data in, which docs/formats.md describes, and depfiles."""

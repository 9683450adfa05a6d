"""The file formats that Ensue keeps its own data in. docs/formats.md describes them."""

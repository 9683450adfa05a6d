"""Digests of files and code, and the certificate that a run with nothing to do checks."""

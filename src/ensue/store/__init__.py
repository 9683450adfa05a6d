"""Keeps bytes by digest and entries by key, here and in shared caches."""

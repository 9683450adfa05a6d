"""Turns system calls into observations."""

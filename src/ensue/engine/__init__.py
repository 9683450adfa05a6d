"""Decides what is due, and owns, rescues and restores outputs.

Data goes one way: plan -> manifest -> decision -> job -> harvest -> record -> events.
"""

"""Brings tasks up to date. `update` takes one task through the stages, and `schedule` decides which goes next.

plan -> check -> restore, or prepare and run -> record -> events
"""

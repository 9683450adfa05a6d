"""The record of all runs, and the questions that it answers. docs/history.md describes both."""

"""What tasks observed: taking it from a trace, sorting their files, and checking whether it still holds."""

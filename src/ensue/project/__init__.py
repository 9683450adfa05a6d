"""The project on disk: its history, who owns each file, and the only code that removes or replaces one."""

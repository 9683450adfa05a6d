"""The graph of one run: the stored plan, its checks, and the tasks that are decoded from it."""

"""Runs one action and says what it touched.

    engine ── worker (one per job slot; the tracer) ── launcher ── command
       │         └── traces ── launcher ── function
       └── worker ── host (has imported the build file) ──┘ forks

The seccomp filter is installed once, in the launchers: a fork and a filter for each command cost four times as much.
"""

"""What stays in memory from one run to the next, for `ensue daemon` and `ensue run --watch`.

    client ── server ── forks ── runner (one for each call: the plain engine, with the caller's variables and streams)
                ├── statcache ── watches   which paths need no new `lstat`
                └── preload ── hosts       the decoded history and plan; the imported build file

Nothing here decides anything. Each part only saves a plain run some loading, and proves itself current before use.
"""

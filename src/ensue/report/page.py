"""The frame of every HTML page: one file that needs no network, and may not use it."""

from __future__ import annotations

import json
from base64 import b64encode
from hashlib import sha256
from html import escape

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; } h2 { font-size: 1.05rem; margin: 1.6rem 0 .4rem; }
"""


def page(title: str, body: str, data: object = None, script: str = "", style: str = "") -> str:
    """`body`, `script` and `style` are trusted. `title` and `data`, the script's `DATA`, may hold any text."""
    code = ""
    policy = "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src 'unsafe-inline'"
    if script:
        # A "<" could close the element. JSON.parse, unlike a literal, gives "__proto__" no meaning.
        text = json.dumps(json.dumps(data)).replace("<", "\\u003c")
        code = f"const DATA = JSON.parse({text});\n{script}"
        policy += f"; script-src 'sha256-{b64encode(sha256(code.encode()).digest()).decode()}'"
        code = f"<script>{code}</script>\n"
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>{_STYLE}{style}</style>\n</head>\n"
        f"<body>\n{body}\n{code}</body>\n</html>\n"
    )

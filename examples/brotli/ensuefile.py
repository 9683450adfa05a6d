"""The Brotli command-line tool. No header is declared: Ensue sees which ones the compiler reads."""

from pathlib import Path

from fetch import fetch

from ensue import glob, out, param, sh

if not Path("src").exists():
    fetch(Path("src"))

level = param("O", "2")

objects = [
    sh("cc -O{level} -Isrc/include -c {c} -o {obj}", level=level, c=c, obj=out(f"build/{c.parent.name}/{c.stem}.o"))
    for c in glob("src/*/*.c")
]
brotli = sh("cc {objects} -lm -o {exe}", objects=objects, exe=out("build/brotli")).options(name="brotli")

check = sh("{brotli} -c {text} | {brotli} -d | cmp - {text}", brotli=brotli, text=Path("src/dec/decode.c"))
check.options(name="round-trip", always=False)

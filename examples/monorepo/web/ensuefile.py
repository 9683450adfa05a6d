from pathlib import Path

from ensue import include, out, out_dir, param, sh

modules = sh("npm ci", to=out_dir("node_modules"))
site = sh("npx tsc", to=out_dir("build/site")).options(after=modules)
data = sh("{table} > {to}", table=include("../lib").table, to=out("build/site/primes.json"))
page = sh("cp {page} {to}", page=Path("index.html"), to=out("build/site/index.html"))
sh(
    "node {server} {site} {port}",
    server=Path("serve.js"),  # A service is not traced, so only what it declares restarts it.
    site=site,
    files=[data, page],
    port=param("port", 8765),
).options(name="dev", service=True)

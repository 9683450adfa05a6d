from ensue import include, sh

sh("LIBPRIMES={so} python -m pytest -q", so=include("../lib").shared).options(name="test", always=False)

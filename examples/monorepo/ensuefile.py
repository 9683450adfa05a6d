"""A C library, a TypeScript app that shows its results, and Python tests of it."""

from ensue import include

include("lib")
include("web")
include("py")

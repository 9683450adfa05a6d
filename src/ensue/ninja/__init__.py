"""`ensue-ninja`: Ninja's file formats, command line, output and tools, and its edges as tasks of the engine.

    options                           the command line
    parser, lexer, variables, dyndep  build files, into the records of `manifest`
    targets                           which edges the named targets need
    tools, compdb, clean              the `-t` tools
    status, progress, terminal        what a build prints
    buildlog, showincludes            what Ninja itself has built, and the output of `deps = msvc`
    buildfile                         what a build needs of a manifest, stored so that it is parsed only once
    frontend, tasks, folder           the manifest as the engine's plan
    driver, runner, listener, advice  one call's builds, through the engine
    generators, stamps                when the build file is made again
    turns                             the order that is learned for edges that write one file
    direct                            the edges that are never skipped, and so run without the engine
    history_tools                     the `-t` tools that need the engine's history

Messages, their prefix `ninja:` and exit statuses are those of Ninja, because editors and CI parse them.

CMake starts Ninja for each of its checks, so these modules import little. That is why their records are plain classes
and not dataclasses or named tuples.
"""

VERSION = "1.13.1"  # The release of Ninja whose behaviour this follows. scripts/ensue-ninja repeats it.

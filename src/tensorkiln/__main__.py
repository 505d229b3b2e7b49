"""`python -m tensorkiln` is the command line."""

from tensorkiln.cli import main

main()

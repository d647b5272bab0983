"""`python -m knnpipe`."""

from knnpipe.cli import main

main()

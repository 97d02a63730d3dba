"""Runs the command line as `python -m embserve`."""

from embserve.cli.main import main

main()

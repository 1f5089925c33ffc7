"""Starts the command line from a checkout. The installed `gazecaps` is the same program."""

from gazecaps.app.cli import main

if __name__ == "__main__":
    main()

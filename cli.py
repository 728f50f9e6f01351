"""Launcher, for `python cli.py run ...` in a clone."""

from streamtta.cli import main

if __name__ == "__main__":
    main()

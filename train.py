"""Equivalent to `attnseg train`."""

from attnseg.cli.main import launch

if __name__ == "__main__":
    launch("train")

"""Equivalent to `attnseg evaluate`."""

from attnseg.cli.main import launch

if __name__ == "__main__":
    launch("evaluate")

"""A backward-compatible alias of `python -m benchmarks.implementations`."""

from benchmarks.implementations import main

if __name__ == "__main__":
    main()

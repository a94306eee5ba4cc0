"""`python -m bulkheads.cli`."""

from . import main

if __name__ == "__main__":
    main()

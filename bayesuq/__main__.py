"""`python -m bayesuq` is the `bayesuq` command."""

from bayesuq._cli import main

if __name__ == "__main__":
    main()

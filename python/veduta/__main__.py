"""`python -m veduta`."""

from veduta.cli import main

if __name__ == "__main__":
    main(prog_name="veduta")

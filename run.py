"""Run tokprep from a checkout. `python run.py --help` lists the options."""

from tokprep.cli import main

if __name__ == "__main__":
    main()

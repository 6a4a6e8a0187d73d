"""`python -m fedcond`."""

from experiments.cli import main

main()

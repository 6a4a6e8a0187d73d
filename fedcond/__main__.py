"""`python -m fedcond`."""

from fedcond.experiments.commands.cli import main

main()

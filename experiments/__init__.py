"""The `fedcond` command: launchers, sweeps, statistics over seeds, and reports."""

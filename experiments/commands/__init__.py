"""The `fedcond` command: parsing and printing. `cli` imports a command only when it runs."""

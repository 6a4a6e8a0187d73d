"""What each `fedcond` command does. `experiments.cli` imports one only when it runs."""

"""Running clients, and carrying messages to them on each engine."""

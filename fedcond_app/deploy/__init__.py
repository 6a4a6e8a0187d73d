"""Setting up and running a federation of real sites."""

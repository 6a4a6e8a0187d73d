"""Messages, and their ways to clients: threads, simulated nodes and deployed sites."""

"""From settings to data sets, and to the clients of a simulation."""

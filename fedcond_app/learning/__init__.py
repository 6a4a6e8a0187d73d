"""Models, statistics and local training."""

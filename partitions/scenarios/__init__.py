"""Scenarios: ways to share a `Dataset` among clients whose data differ."""

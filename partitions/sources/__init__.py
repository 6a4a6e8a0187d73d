"""Readers that turn a name, a file or a folder into a `Dataset`."""

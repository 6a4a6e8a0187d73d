"""Plug-ins for fedcond."""

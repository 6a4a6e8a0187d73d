"""Everything on disk: atomic, versioned, and free of pickle."""

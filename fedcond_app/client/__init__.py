"""One client: its state, its work, and a site's own config."""

"""Using a finished run: predictions for old clients and new sites, and export."""

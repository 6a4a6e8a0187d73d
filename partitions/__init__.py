"""Data in, one client's arrays out: data sets, readers, scenarios and splits."""

"""Ways to combine tree models that sites have trained alone, for tabular regression."""

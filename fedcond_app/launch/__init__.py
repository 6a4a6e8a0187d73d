"""Starting Flower and Ray, and ending all that they start."""

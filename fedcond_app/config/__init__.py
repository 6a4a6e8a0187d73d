"""Settings, and the plug-ins that they name. Nothing here imports torch."""

"""The Flower app: settings, models, local training, hosting, the round loop and its files."""

"""The Flower app: settings, learning, its clients and server, and how it is started."""

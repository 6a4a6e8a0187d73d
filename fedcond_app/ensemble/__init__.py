"""`fedcond ensemble`: a second Flower app, on the same hosting, readers and run folder."""

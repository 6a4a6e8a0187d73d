"""Federated methods: each one's Flower Strategy and, beside it, what its clients do."""

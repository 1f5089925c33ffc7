"""The training loop, its optimiser and recipes, and the tasks and data that it trains on."""

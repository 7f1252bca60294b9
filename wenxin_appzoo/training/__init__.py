"""The one training loop, with its optimiser, schedule, state and run folder."""

"""The user's state: how it is taken apart and put together again, and what can be wrong with it."""

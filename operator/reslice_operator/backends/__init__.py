"""A backend observes, creates and deletes slices, stores the status and authenticates hosts. It decides nothing."""

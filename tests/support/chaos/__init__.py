"""A cluster and a workload around the real planner and mailbox, with enough ways to go wrong for random tests."""

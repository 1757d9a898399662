"""Every decision of the operator, as pure functions: no I/O, no clock. Start reading at `planner.py`."""

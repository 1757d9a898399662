"""A stand-in for the JobSet controller and its webhook, so that the demo needs no Go build."""

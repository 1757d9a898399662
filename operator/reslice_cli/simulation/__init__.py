"""`reslice simulate`: replays failures, and lets the planner choose the members as it would in a real job."""

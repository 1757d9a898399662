"""`reslice simulate`: failures, replayed through the planner's own choice of members."""

"""Every decision, as pure functions of what was observed. It knows slices, hosts and an optional controller."""

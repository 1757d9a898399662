"""The operator: watches slices, decides membership, and publishes it as epochs."""

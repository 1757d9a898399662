"""Code that runs inside the sandbox's pods, to make up for the hardware that is not there."""

"""The few decisions in which the runtimes differ. `base.RuntimePolicy` lists them."""

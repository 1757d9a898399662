"""The runtimes. `base` defines what each must provide; everything else in the SDK is shared between them."""

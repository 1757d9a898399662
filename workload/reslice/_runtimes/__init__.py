"""The runtimes. `base` says what each must provide; everything else in the SDK is shared between them."""

"""`reslice launch`: run a manifest as processes on this machine."""

"""A stand-in for the kubelet: it runs each pod's command as a process on this machine."""

"""`python -m reslice.selftest` checks what Reslice assumes of the hardware, on one host and with no cluster."""

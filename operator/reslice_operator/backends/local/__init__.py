"""The backend of `reslice launch`: hosts are processes on this machine, and the status is a file."""

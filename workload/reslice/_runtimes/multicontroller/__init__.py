"""The multi-controller runtime.

Stock JAX dies whole when one process dies, and cannot change its world. So in each pod the process that calls
`main()` becomes an agent, which holds the snapshots, and every epoch gets a new trainer process.
"""

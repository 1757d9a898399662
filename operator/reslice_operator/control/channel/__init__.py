"""The HTTPS endpoint at which workloads report and get their directives."""

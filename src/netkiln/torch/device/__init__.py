"""The eager device: each operator is compiled and run as it is called."""

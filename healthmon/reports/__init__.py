"""Report computations without I/O, shared by the web server and the commands."""

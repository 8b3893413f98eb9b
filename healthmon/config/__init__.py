"""Loading and validation of the YAML config file as typed settings."""

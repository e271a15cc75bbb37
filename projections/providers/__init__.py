"""What firstcause knows of each model provider's API."""

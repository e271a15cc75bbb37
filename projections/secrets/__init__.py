"""Finds credentials, and takes them out of what is stored or shown."""

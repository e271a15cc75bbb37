"""Each module is one part of `make bench`. Its docstring gives the method, and `measure` the figures."""

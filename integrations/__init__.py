"""One module for each agent framework, built on `firstcause` and `firstcause.adapter` alone."""

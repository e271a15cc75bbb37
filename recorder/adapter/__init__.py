"""What every integration of a framework stands on. Users import it as `firstcause.adapter`."""

"""Message histories, in a provider's own format or in a framework's."""

"""A run's state: what it holds, how an event is judged against it and folded into it, and what is next."""

"""The proxy and the workers, as the supervisor has them."""

"""Commands, one file a family, and the dispatcher that runs them."""

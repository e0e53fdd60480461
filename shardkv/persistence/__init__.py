"""Data files, as workers, the supervisor and the tools all use them."""

"""Commands on sorted sets, geospatial ones included."""

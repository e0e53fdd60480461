"""Deciding which dbs move where: on request, and to stop one from delaying others."""

"""Lua scripts and functions in a sandbox, handed their way to run commands."""

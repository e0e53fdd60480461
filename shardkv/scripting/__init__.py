"""Lua scripts and functions in a sandbox.

This package knows nothing of commands or keys: the caller passes a ScriptHost that runs commands.
In the Lua files, `host` is the table of Python functions and constants that sandbox.py provides.
"""

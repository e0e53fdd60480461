"""The launched process: children, saves, holds, the manifest and shared state."""

"""Device code. `Launcher` passes arguments by name; a pointer that is None switches its work off."""

"""Object storage, and starting or joining Ray."""

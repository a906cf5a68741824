"""The interface to a device's streams."""

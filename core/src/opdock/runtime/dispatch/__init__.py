"""The path of a call, from the function that users call to a cached kernel."""

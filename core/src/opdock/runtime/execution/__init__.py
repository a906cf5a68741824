"""Running a chosen kernel or the reference, with the checks of its indices."""

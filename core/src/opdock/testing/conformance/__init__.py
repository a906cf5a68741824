"""The conformance suite: cases generated from the ops' specs and a plugin's manifest."""

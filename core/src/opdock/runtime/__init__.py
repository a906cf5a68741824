"""The machinery behind every op. Private: its public names are in `opdock` and `opdock.plugin`."""

"""What every other part needs: errors, settings, caches and torch's private APIs."""

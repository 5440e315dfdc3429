"""What ranks tell each other through the store: never data, and nothing at all while calls go well."""

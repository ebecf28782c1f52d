"""The built-in data sets. Importing a module here registers its choices."""

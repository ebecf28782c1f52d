"""Short names such as q4.12:sr: reading them, writing them and listing them."""

"""Bad input for every decoder: seeded in the tests, and guided by coverage under `make fuzz`."""

"""What the ops' cases are made of, and the whole models that `bench` times."""

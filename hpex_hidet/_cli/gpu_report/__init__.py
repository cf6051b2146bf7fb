"""`make gpu-report`: all that we want from a GPU, in one run. `steps` lists it, and `runner` carries it out."""

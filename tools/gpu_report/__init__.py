"""`make gpu-report`: all that we want from a GPU. `steps` lists it, `parts` orders it, and `runner` carries it out."""

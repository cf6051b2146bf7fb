"""One module an op: check the arguments, allocate, launch, and tie forward to backward."""

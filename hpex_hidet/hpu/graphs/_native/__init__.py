"""What a replay does at every call, in C++: taking its arguments apart, watching its state, and running its ops."""

"""What-ifs that keep the work of a trace, and change what it holds and for how long."""

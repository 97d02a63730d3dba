"""What the benchmarks use to start servers, send load, check answers and measure time."""

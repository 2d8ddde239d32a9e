"""Where simulated clients run. Each engine is a set of workers behind the same packing grid."""

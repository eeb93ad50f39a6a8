"""Special functions of float32 and float64 tensors, over their whole domain."""

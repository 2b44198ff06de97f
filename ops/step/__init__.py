"""The kernels that prepare a step's inputs and record its results, on the device."""

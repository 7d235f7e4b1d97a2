"""Times moekern beside the hardware's floor and other libraries: `python -m benchmarks --help`."""

"""Scientific programs, each written once for stagejit and JAX.

Each module's `make(np, scipy, func)` takes a library's `numpy`, its `scipy`, and its transforms with its control flow.
It gives the function to compile, and that function's arguments.
"""

PROGRAMS = ("gaussian_process", "laplace", "hamiltonian_monte_carlo", "kalman_filter", "burgers", "implicit_solve")

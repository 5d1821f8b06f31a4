"""Burgers' equation on 256 points by a pseudo-spectral method, and a misfit's gradient through its 200 steps."""

import numpy

POINTS, STEPS, DT = 256, 200, 1e-3


def make(np, scipy, func):
    def misfit(first, viscosity, target):
        wavenumbers = np.fft.rfftfreq(POINTS, 1 / POINTS)
        is_kept = wavenumbers < POINTS / 3

        def slope(spectrum):
            flux = np.fft.rfft(np.fft.irfft(spectrum) ** 2 / 2)
            return -1j * wavenumbers * is_kept * flux - viscosity * wavenumbers**2 * spectrum

        def runge_kutta(_, spectrum):
            k1 = slope(spectrum)
            k2 = slope(spectrum + DT / 2 * k1)
            k3 = slope(spectrum + DT / 2 * k2)
            k4 = slope(spectrum + DT * k3)
            return spectrum + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

        last = np.fft.irfft(func.fori_loop(0, STEPS, runge_kutta, np.fft.rfft(first)))
        return np.mean((last - target) ** 2)

    x = numpy.linspace(0, 2 * numpy.pi, POINTS, endpoint=False)
    return func.value_and_grad(misfit, (0, 1)), (numpy.sin(x), numpy.array(0.05), 0.8 * numpy.sin(x - 0.1))

"""The differential equations of the simulator: neural activity on a graph, and hemodynamics."""

import numpy as np
from numba import njit

STEP_SECONDS = 0.25
SUBSTEPS = 4  # so that a fast connection propagates its signal within one step


@njit(cache=True, fastmath=True)
def simulate_switching(
    uniform_samples: np.ndarray, on_fraction: float, on_seconds: float
) -> np.ndarray:
    """Convert `uniform_samples`, (n_steps, n_processes), to two-state Markov chains."""
    stop_probability = STEP_SECONDS / on_seconds
    start_probability = stop_probability * on_fraction / (1 - on_fraction)
    states = np.empty_like(uniform_samples)
    states[0] = uniform_samples[0] < on_fraction
    for step in range(1, len(uniform_samples)):
        for process in range(uniform_samples.shape[1]):
            on_probability = (
                1 - stop_probability if states[step - 1, process] else start_probability
            )
            states[step, process] = uniform_samples[step, process] < on_probability
    return states


@njit(cache=True, fastmath=True)
def integrate_neural_activity(
    inputs: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    couplings: np.ndarray,
    time_constants: np.ndarray,
    saturation: float,
    adaptation: float,
) -> np.ndarray:
    """Integrate `tau x' = -x - adaptation * a + sum(coupling * rate(x)) + input`, `a' = x - a`.

    `inputs` and the result are (n_steps, n_regions); `couplings` is (n_steps, n_edges). Without
    saturation and adaptation this is the bilinear model of DCM, or, under Gaussian input, an
    Ornstein-Uhlenbeck process; with them each region is a neural mass.
    """
    n_steps, n_regions = inputs.shape
    update_rate = 1 - np.exp(-STEP_SECONDS / SUBSTEPS / time_constants)
    activity = np.empty_like(inputs)
    state, adapted, drive = np.zeros(n_regions), np.zeros(n_regions), np.zeros(n_regions)
    for step in range(n_steps):
        for _ in range(SUBSTEPS):
            for region in range(n_regions):
                drive[region] = inputs[step, region] - adaptation * adapted[region]
            for edge in range(len(sources)):
                rate = state[sources[edge]] / (1 + saturation * abs(state[sources[edge]]))
                drive[targets[edge]] += couplings[step, edge] * rate
            for region in range(n_regions):
                state[region] += update_rate[region] * (drive[region] - state[region])
        for region in range(n_regions):
            adapted[region] += STEP_SECONDS * (state[region] - adapted[region])
            activity[step, region] = state[region]
    return activity


@njit(cache=True, fastmath=True)
def integrate_balloon_model(
    activity: np.ndarray, decay: np.ndarray, feedback: np.ndarray, transit_seconds: np.ndarray
) -> np.ndarray:
    """Return the BOLD signal of the balloon model for `activity` (n_steps, n_regions).

    The other arguments hold a value for each region. Grubb's exponent is 1/3. Volume and
    deoxyhemoglobin take implicit steps, which are stable at any transit time.
    """
    resting_extraction = 0.34
    bold = np.empty_like(activity)
    n_regions = activity.shape[1]
    signal = np.zeros(n_regions)
    flow, volume, deoxy = np.ones(n_regions), np.ones(n_regions), np.ones(n_regions)
    for step in range(len(activity)):
        for i in range(n_regions):
            signal_derivative = (
                activity[step, i] - decay[i] * signal[i] - feedback[i] * (flow[i] - 1)
            )
            signal[i] += STEP_SECONDS * signal_derivative
            flow[i] = max(flow[i] + STEP_SECONDS * signal[i], 0.1)
            rate = STEP_SECONDS / transit_seconds[i]
            volume[i] += rate * (flow[i] - volume[i] ** 3) / (1 + 3 * rate * volume[i] ** 2)
            extraction = 1 - np.exp(np.log(1 - resting_extraction) / flow[i])
            inflow = flow[i] * extraction / resting_extraction
            deoxy[i] = (deoxy[i] + rate * inflow) / (1 + rate * volume[i] ** 2)
            bold[step, i] = (
                7 * resting_extraction * (1 - deoxy[i])
                + 2 * (1 - deoxy[i] / volume[i])
                + (2 * resting_extraction - 0.2) * (1 - volume[i])
            )
    return bold


@njit(cache=True, fastmath=True)
def integrate_linear_activity(equilibria: np.ndarray, transition: np.ndarray) -> np.ndarray:
    """Integrate a linear network exactly, at a cost that does not depend on its edge count.

    `equilibria`, (n_steps, n_regions), is the fixed point under each step's input. `transition`
    is the matrix exponential that maps the deviation from it, a row vector, over one step.
    """
    activity = np.empty_like(equilibria)
    state = np.zeros_like(equilibria[0])
    for step in range(len(equilibria)):
        state = equilibria[step] + (state - equilibria[step]) @ transition
        activity[step] = state
    return activity

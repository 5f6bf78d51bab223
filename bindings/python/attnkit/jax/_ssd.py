"""The Mamba-2 scan and step. docs/ssd.md defines every option."""

import jax

from .._arrays import Arguments, Array
from .._kinds import Values
from .._library import Error
from .._operator import Unpack, lists_options
from .._ssd import SCAN, STEP, ScanOptions, StepOptions, step_arguments
from ._call import SameAs
from ._operators import read, run


@lists_options(ScanOptions)
def ssd_scan(
    x: Array, dt: Values, A: Values, B: Array, C: Array, **options: Unpack[ScanOptions]
) -> tuple[jax.Array, ...]:
    """Scans x [T, H, P] with dt [T, H], A [H], and B and C [T, G, N]. It has no gradient.

    Returns out and the final states [batch, H, P, N], and with `return_raw_states` the state after every chunk.
    With `final_state_indices`, the second result is the updated pool: `final_states`, or else `initial_states`.
    """
    given: Arguments = {"x": x, "dt": dt, "A": A, "B": B, "C": C, **options}
    settings, arrays = read(SCAN, given)
    if "final_states" in arrays:
        is_one_pool = given["final_states"] is given.get("initial_states")
    else:
        is_one_pool = "final_state_indices" in arrays
    if is_one_pool:
        if "initial_states" not in arrays:
            raise Error("final_state_indices is given without a pool; expected final_states or initial_states")
        arrays["final_states"] = arrays.pop("initial_states")
        settings += (("initial_states", SameAs("final_states")),)
    results = run(SCAN, settings, arrays)
    return tuple(results[name] for name in SCAN.results if name in results)


@lists_options(StepOptions)
def ssd_step(
    states: Array | None, x: Array, dt: Values, A: Values, B: Array, C: Array, **options: Unpack[StepOptions]
) -> tuple[jax.Array, jax.Array]:
    """Takes `states` [slots, H, P, N] through x [batch, H, P] or [batch, tokens, H, P]. Returns (out, states).

    The states are copied unless jit may reuse them, as it may donated ones. With `final_states`, the second result is
    that pool, updated.
    """
    settings, arrays = read(STEP, step_arguments(states, {"x": x, "dt": dt, "A": A, "B": B, "C": C, **options}))
    if "states" not in arrays and "final_states" not in arrays:
        raise Error("states is None; ssd_step needs it, or initial_states and final_states")
    results = run(STEP, settings, arrays)
    return results["out"], results["states" if "states" in arrays else "final_states"]

"""The 17 disturbance classes, in the order and spelling of SEED-PQD."""

from enum import StrEnum

from pqd_shared.limits import WINDOW_SAMPLES as WINDOW_SAMPLES


class Component(StrEnum):
    """An elementary disturbance. Its value is the name of the class that has no other component."""

    SAG = "Sag"
    SWELL = "Swell"
    INTERRUPTION = "Interruption"
    IMPULSE = "Transient"
    OSCILLATION = "Oscillatory_Transient"
    HARMONICS = "Harmonics"
    FLICKER = "Flicker"
    NOTCH = "Notch"


# By class name, in label order. A second component occurs only within the duration of the first.
COMPONENTS: dict[str, tuple[Component, ...]] = {
    "Pure_Sinusoidal": (),
    "Sag": (Component.SAG,),
    "Swell": (Component.SWELL,),
    "Interruption": (Component.INTERRUPTION,),
    "Transient": (Component.IMPULSE,),
    "Oscillatory_Transient": (Component.OSCILLATION,),
    "Harmonics": (Component.HARMONICS,),
    "Harmonics_with_Sag": (Component.HARMONICS, Component.SAG),
    "Harmonics_with_Swell": (Component.HARMONICS, Component.SWELL),
    "Flicker": (Component.FLICKER,),
    "Flicker_with_Sag": (Component.FLICKER, Component.SAG),
    "Flicker_with_Swell": (Component.FLICKER, Component.SWELL),
    "Sag_with_Oscillatory_Transient": (Component.SAG, Component.OSCILLATION),
    "Swell_with_Oscillatory_Transient": (Component.SWELL, Component.OSCILLATION),
    "Sag_with_Harmonics": (Component.SAG, Component.HARMONICS),
    "Swell_with_Harmonics": (Component.SWELL, Component.HARMONICS),
    "Notch": (Component.NOTCH,),
}
CLASSES = tuple(COMPONENTS)
CLASS_BY_COMPONENTS = {components: name for name, components in COMPONENTS.items()}
HEALTHY = CLASSES.index(CLASS_BY_COMPONENTS[()])
DISTURBED_LABELS = tuple(label for label in range(len(CLASSES)) if label != HEALTHY)

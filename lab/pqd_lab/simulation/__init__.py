"""A federation simulated in one process, on the product's own round logic."""

from pqd_lab.simulation.rounds import RoundRecord, Simulation, simulate
from pqd_lab.simulation.scenario import Scenario

__all__ = ["RoundRecord", "Scenario", "Simulation", "simulate"]

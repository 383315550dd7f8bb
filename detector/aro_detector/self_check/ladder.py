"""The order in which modes are tried, from the plainest up. This module does not import torch."""

from functools import cached_property

import msgspec
from msgspec.structs import replace

from aro_datasets.errors import AroError, UnusableGpuError
from aro_detector.architecture import Architecture
from aro_detector.modes import Mode
from aro_detector.self_check.agreement import disagreement
from aro_detector.self_check.messages import Failure, Figures, Probe
from aro_detector.self_check.process import ProbeProcess

_SECONDS, _COMPILING_SECONDS = 180, 900
_PLAINEST = Mode("fp32")


class Verdict(msgspec.Struct, frozen=True):
    mode: Mode
    packs: bool = True
    reasons: tuple[str, ...] = ()


class Ladder:
    """Eager modes and compiled code must be near the CPU's result. Graphs and packing must change nothing."""

    def __init__(self, device: str, architecture: Architecture, process: ProbeProcess) -> None:
        self._device, self._architecture, self._process = device, architecture, process
        self._figures: dict[Probe, Figures] = {}

    def without_compiling(self, wished: Mode) -> Verdict:
        eager, reasons = Mode(wished.precision), []
        if fault := self._fault(eager):
            reasons.append(f"Eager execution in {eager.precision} failed: {fault}.")
            if eager != _PLAINEST and (fault := self._fault(_PLAINEST)):
                reasons.append(f"So it did in fp32: {fault}.")
            if fault:
                remedy = "Try another driver or torch, or set CUDA_VISIBLE_DEVICES=-1 to train on the CPU."
                raise UnusableGpuError(" ".join(["The device does not train correctly.", *reasons, remedy]))
            return self._with_packing(_PLAINEST, [*reasons, "In fp32 it agrees with the CPU."])
        mode = eager
        reasons.append(f"Eager execution in {eager.precision} agrees with the CPU in fp32.")
        if wished.graphs:
            if fault := self._fault(graphs := replace(eager, graphs=True), same_as=eager):
                reasons.append(f"Graphs failed: {fault}.")
            else:
                mode = graphs
                reasons.append("Graphs agree with it.")
        return self._with_packing(mode, reasons)

    def with_compiling(self, wished: Mode, below: Verdict) -> Verdict:
        """`below` is the verdict without compiling."""
        if replace(below.mode, compiled=True) != wished:
            return below
        if fault := self._fault(wished):
            return replace(below, reasons=(*below.reasons, f"Compiling failed: {fault}."))
        reasons = [*below.reasons, "Compiled code agrees with the CPU."]
        return self._with_packing(wished, reasons) if below.packs else Verdict(wished, False, tuple(reasons))

    def _with_packing(self, mode: Mode, reasons: list[str]) -> Verdict:
        if self._device != "cpu" and (fault := self._fault(mode, same_as=mode, packed=True)):
            return Verdict(mode, False, (*reasons, f"Trials take turns, because packing failed: {fault}."))
        return Verdict(mode, True, tuple(reasons))

    def _fault(self, mode: Mode, same_as: Mode | None = None, packed: bool = False) -> str | None:
        """What is wrong with the mode, if anything."""
        expected = self._figures[self._probe(same_as)] if same_as else self._on_the_cpu
        probe = self._probe(mode, packed)
        answer = self._process.run(probe, _time_limit(probe))
        if isinstance(answer, Failure):
            if answer.out_of_memory:  # It says nothing about the mode, and must not be remembered.
                raise UnusableGpuError("The device has no memory left even for the self-check. Free it first.")
            fault: str | None = answer.cause.rstrip(".")
        else:
            self._figures[probe], fault = answer, disagreement(answer, expected, exactly=bool(same_as))
        if fault:
            self._process.close()
        return fault

    def _probe(self, mode: Mode, packed: bool = False) -> Probe:
        return Probe(self._device, self._architecture, mode, packed)

    @cached_property
    def _on_the_cpu(self) -> Figures:
        probe = Probe("cpu", self._architecture, _PLAINEST)
        answer = self._process.run(probe, _COMPILING_SECONDS)  # It includes the start, which a slow disk delays.
        if isinstance(answer, Failure):
            raise AroError(f"The self-check could not train on the CPU: {answer.cause}")
        return answer


def _time_limit(probe: Probe) -> float:
    return _COMPILING_SECONDS if probe.mode.compiled else _SECONDS

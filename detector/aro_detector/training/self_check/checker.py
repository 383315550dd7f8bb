"""Tries a device's modes in order, from the plainest up. This module does not import torch."""

from functools import cached_property

import msgspec
from msgspec.structs import replace

from aro_datasets.errors import UnusableGpuError
from aro_detector.config.modes import Mode
from aro_detector.families.architecture import Architecture
from aro_detector.training.self_check.agreement import disagreement
from aro_detector.training.self_check.messages import Failure, Figures, Probe
from aro_detector.training.self_check.process import ProbeProcess

_SECONDS, _COMPILING_SECONDS = 180, 900
_PLAINEST = Mode("fp32")


class CheckResult(msgspec.Struct, frozen=True):
    """The fastest mode that passed, whether trials may share the device, and why."""

    mode: Mode
    packs: bool = True
    reasons: tuple[str, ...] = ()
    conclusive: bool = True
    """False if a probe crashed or hung."""


class ModeChecker:
    """Finds the fastest mode that trains correctly.

    Eager modes and compiled code must be near fp32 on the CPU. Graphs and packing must change nothing.
    """

    def __init__(self, device: str, architecture: Architecture, process: ProbeProcess) -> None:
        self._device, self._architecture, self._process = device, architecture, process
        self._figures: dict[Mode, Figures] = {}
        self._conclusive = True

    def without_compiling(self, wished: Mode) -> CheckResult:
        """Check eager execution, then graphs, then packing."""
        eager, reasons = Mode(wished.precision), []
        if fault := self._fault(eager):
            reasons.append(f"Eager execution in {eager.precision} failed: {fault}.")
            if eager != _PLAINEST and (fault := self._fault(_PLAINEST)):
                reasons.append(f"So it did in fp32: {fault}.")
            if fault:
                remedy = "Try another driver or torch."
                raise UnusableGpuError(" ".join(["The device does not train correctly.", *reasons, remedy]))
            return self._with_packing(_PLAINEST, [*reasons, "In fp32 it agrees with a reference run."])
        mode = eager
        reasons.append(f"Eager execution in {eager.precision} agrees with a reference run.")
        if wished.graphs:
            if fault := self._fault(graphs := replace(eager, graphs=True), same_as=eager):
                reasons.append(f"Graphs failed: {fault}.")
            else:
                mode = graphs
                reasons.append("So do graphs.")
        return self._with_packing(mode, reasons)

    def with_compiling(self, wished: Mode, below: CheckResult) -> CheckResult:
        """Check compiled code. `below` is the result without compiling, which holds if this fails."""
        if fault := self._fault(wished):
            return replace(
                below, reasons=(*below.reasons, f"Compiling failed: {fault}."), conclusive=self._conclusive
            )
        reasons = [*below.reasons, "So does compiled code."]
        return self._with_packing(wished, reasons) if below.packs else CheckResult(wished, False, tuple(reasons))

    def _with_packing(self, mode: Mode, reasons: list[str]) -> CheckResult:
        if self._device != "cpu" and (fault := self._fault(mode, same_as=mode, packed=True)):
            return CheckResult(
                mode, False, (*reasons, f"Trials take turns, because packing failed: {fault}."), self._conclusive
            )
        return CheckResult(mode, True, tuple(reasons), self._conclusive)

    def _fault(self, mode: Mode, same_as: Mode | None = None, packed: bool = False) -> str | None:
        """What is wrong with the mode, if anything."""
        expected = self._figures[same_as] if same_as else self._on_the_cpu
        answer = self._run(mode, packed)
        if isinstance(answer, Failure) and not mode.compiled:  # A cold disk or a busy GPU may be to blame.
            self._process.close()
            answer = self._run(mode, packed)
        if isinstance(answer, Failure):
            self._conclusive = False
            fault: str | None = answer.cause.rstrip(".")
        else:
            self._figures.setdefault(mode, answer)
            fault = disagreement(answer, expected, exactly=bool(same_as))
            if fault and same_as and not disagreement(answer, expected, exactly=False) and self._varies(same_as):
                fault = None
        if fault:
            self._process.close()
        return fault

    def _varies(self, mode: Mode) -> bool:
        """Whether the mode differs from itself, as with kernels that add in no fixed order."""
        self._process.close()
        again = self._run(mode)
        return not isinstance(again, Failure) and bool(disagreement(again, self._figures[mode], exactly=True))

    def _run(self, mode: Mode, packed: bool = False) -> Figures | Failure:
        probe = Probe(self._device, self._architecture, mode, packed)
        answer = self._process.run(probe, _time_limit(probe))
        # It says nothing about the mode. Compiling may be checked in mid-search, which can go on without it.
        if isinstance(answer, Failure) and answer.out_of_memory and not mode.compiled:
            raise UnusableGpuError("The device has no memory left even for the self-check. Free it first.")
        return answer

    @cached_property
    def _on_the_cpu(self) -> Figures:
        probe = Probe("cpu", self._architecture, _PLAINEST)
        answer = self._process.run(probe, _COMPILING_SECONDS)  # It includes the start, which a slow disk delays.
        if isinstance(answer, Failure):
            raise UnusableGpuError(f"The self-check could not train on the CPU: {answer.cause}")
        return answer


def _time_limit(probe: Probe) -> float:
    return _COMPILING_SECONDS if probe.mode.compiled else _SECONDS

"""Runs each component's cases through the reference, frees it, and then runs them through the build."""

from collections import defaultdict
from collections.abc import Callable

import torch

from qwen25_omni_neuron.diagnostics.reference import in_bfloat16, load_reference, why_no_reference
from qwen25_omni_neuron.diagnostics.verify.cases import Case, Outputs
from qwen25_omni_neuron.diagnostics.verify.decoders import talker_cases, thinker_cases
from qwen25_omni_neuron.diagnostics.verify.encoders import audio_cases, vision_cases
from qwen25_omni_neuron.diagnostics.verify.measures import Check, errors
from qwen25_omni_neuron.diagnostics.verify.repeats import DEVICE_ROUNDS, HOST_ROUNDS, Repeat, changes
from qwen25_omni_neuron.diagnostics.verify.report import REPEATS, Result, VerifyReport, describe_build
from qwen25_omni_neuron.diagnostics.verify.token2wav import dit_cases, vocoder_cases
from qwen25_omni_neuron.engine.model import Model
from qwen25_omni_neuron.errors import CompiledModelError, InputError
from qwen25_omni_neuron.progress import Progress

Errors = dict[tuple[str, str], float]  # by output and measure

# In the pipeline's order. Each is given the reference's outputs so far, and never ours.
CASES: dict[str, Callable[[Model, Outputs], list[Case]]] = {
    "vision": vision_cases,
    "audio": audio_cases,
    "thinker": thinker_cases,
    "talker": talker_cases,
    "dit": dit_cases,
    "vocoder": vocoder_cases,
}


@torch.no_grad()
def verify_model(model: Model, progress: Progress) -> VerifyReport:
    """Compares every compiled component with transformers, and each graph with itself when repeated."""
    earlier: Outputs = {}
    results, repeats = [], list[Repeat]()
    for name, make_cases in CASES.items():
        if ("dit" if name == "vocoder" else name) not in model.settings.components:
            results.append(Result(name))
            continue
        if reason := why_no_reference(name):
            results.append(Result(name, not_compared=reason))
            continue
        cases = make_cases(model, earlier)
        expected, noise = _run_reference(model, name, cases, progress)
        for outputs in expected:
            earlier |= outputs
        results.append(_run_build(model, name, cases, expected, noise, progress))
        if results[-1].status == "passed":
            runner = model.runner(name)
            repeats += [
                Repeat(name, runner.graph, each.repeatable(runner)) for each in cases if each.repeatable
            ]
    _run_repeats(model, repeats, {each.component: each for each in results}, progress)
    return VerifyReport(describe_build(model), results)


def _run_reference(
    model: Model, name: str, cases: list[Case], progress: Progress
) -> tuple[list[Outputs], Errors]:
    """The float32 outputs and, for a bfloat16 build, the reference's own worst errors in bfloat16."""
    narrow = model.settings.dtype_of(name) == torch.bfloat16
    expected = []
    noise: Errors = defaultdict(float)
    with (
        progress.task(f"Running the reference {name}", len(cases) * (1 + narrow), "cases") as advance,
        load_reference(model.weights.source(name), name) as module,
    ):
        for case in cases:
            expected.append(case.reference(module))
            advance()
        if narrow:
            with in_bfloat16(module):
                for case, exact in zip(cases, expected, strict=True):
                    for key, error in _errors(case.reference(module), exact).items():
                        noise[key] = max(noise[key], error)
                    advance()
    return expected, noise


def _run_build(
    model: Model, name: str, cases: list[Case], expected: list[Outputs], noise: Errors, progress: Progress
) -> Result:
    result, waiting = Result(name), [case.name for case in cases]
    try:
        runner = model.runner(name)
        with progress.task(f"Comparing {name}", len(cases), "cases") as advance:
            for case, exact in zip(cases, expected, strict=True):
                found = _errors(case.ours(runner), exact)
                result.checks += [
                    Check(case.name, *key, error, noise.get(key)) for key, error in found.items()
                ]
                result.caveats += [f"{case.name}: {case.caveat}"] if case.caveat else []
                waiting.remove(case.name)
                advance()
    except (InputError, CompiledModelError):
        raise
    except Exception as error:
        # A crash belongs in the ticket too. Its message may hold paths, so only the terminal gets that.
        progress.warn(f"{name} did not run: {error}")
        result.crash = type(error).__name__
        result.caveats += [f"{case}: not run" for case in waiting]
    return result


def _run_repeats(model: Model, repeats: list[Repeat], results: dict[str, Result], progress: Progress) -> None:
    """Adds a check for each graph: the most that its result changed."""
    rounds = DEVICE_ROUNDS if model.settings.uses_neuron or model.settings.uses_gpu else HOST_ROUNDS
    found: dict[Repeat, list[float]] = {each: [] for each in repeats}
    try:
        with progress.task("Repeating the graphs", rounds * len(repeats), "calls") as advance:
            for each, change in changes(repeats, rounds):
                found[each].append(change)
                advance()
    except Exception as error:
        progress.warn(f"The graphs did not run among each other: {error}")
        for each in repeats:
            results[each.component].crash = type(error).__name__
        return
    for each, seen in found.items():
        worst = float(torch.tensor(seen).max())
        results[each.component].checks.append(Check(each.call.bucket, REPEATS, "worst row", worst, None))


def _errors(actual: Outputs, expected: Outputs) -> Errors:
    return {
        (output, measure): error
        for output in expected
        for measure, error in errors(output, actual[output], expected[output]).items()
    }

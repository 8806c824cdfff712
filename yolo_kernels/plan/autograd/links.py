"""Cuts a plan into *links* of a few steps each, and works out what each must save for its backward pass."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..bind import BoundPlan
from ..ir import Key, Plan, Step
from ..replay import Replayer
from ..steps import is_saved_by_stock

# Shorter links free memory sooner, and longer ones take less host time, which is what bounds a GPU.
_STEPS_PER_LINK, _STEPS_PER_GPU_LINK = 6, 12


@dataclass(eq=False)
class Link:
    steps: Sequence[Step]
    differentiable: Sequence[Step]
    """The steps that have a backward pass."""
    chain: Step | None
    """Stands for the connected part of the plan that those belong to."""
    arguments: Sequence[Key]
    """The caller's tensors that get their gradients from this link."""
    outputs: Sequence[Step]
    saves: Sequence[Key]
    """What to save for the backward pass. A run need not have all of them."""
    step_saves: dict[Step, list[Key]]
    """The part of that which each step needs, if it needs any."""
    gradients: frozenset[Key]
    """The gradients that its backward pass starts from."""
    keeps: frozenset[Key]
    """What later links may need."""
    forward: Replayer
    backward: Replayer
    forms: dict[tuple[Key, ...], Any] = field(default_factory=dict)
    """The shapes, dtypes and devices of each set of tensors that it has saved."""


@dataclass(eq=False)
class Training:
    links: Sequence[Link]
    needs: Collection[int]
    """The tensors that need gradients."""
    learned: Collection[Key]
    """The caller's tensors that need gradients, and that the outputs depend on."""
    private: Collection[Step]
    """The inputs to copy: PyTorch would not save them, so the caller may change them before backward."""
    gradient_outputs: int
    """How many of the plan's outputs need gradients."""


def contributing(plan: Plan, outputs: Iterable[Step]) -> set[int]:
    """The tensors that these outputs depend on."""
    found = {step.outputs[0] for step in outputs}
    for step in reversed(plan.steps):
        if not found.isdisjoint(step.outputs):
            found.update(step.reads)
    return found


def _chains(plan: Plan, needs: Collection[int]) -> dict[Step, Step]:
    """Maps each step with a backward pass to a step that stands for all those that it is connected to.

    Two models in one plan thus stay apart in autograd's graph, and each can run backward on its own.
    """
    chains: dict[Step, Step] = {}
    for step in plan.steps:
        if any(output in needs for output in step.outputs):
            sources = dict.fromkeys(chains[plan.producers[x]] for x in step.reads if x in needs)
            first, *others = sources or [step]
            if others:
                chains = {member: first if chain in others else chain for member, chain in chains.items()}
            chains[step] = first
    return chains


def _cut(plan: Plan, chains: dict[Step, Step], length: int) -> Iterator[tuple[list[Step], Step | None]]:
    steps: list[Step] = []
    chain: Step | None = None
    for step in plan.steps:
        if len(steps) == length or (chain and chains.get(step, chain) is not chain):
            yield steps, chain
            steps, chain = [], None
        steps.append(step)
        chain = chains.get(step, chain)
    yield steps, chain


def _operand_keys(plan: Plan, tensor_ids: Iterable[int], recompute: bool) -> Iterator[Key]:
    """All that is needed to read these tensors as operands."""
    pending, seen = list(tensor_ids), set()
    while pending:
        if (tensor_id := pending.pop()) not in seen:
            seen.add(tensor_id)
            step = plan.producers[tensor_id]
            yield from step.operand_keys(tensor_id)
            if recompute and step.is_recomputable:
                pending += step.reads
            else:
                yield step.result


def plan_training(bound: BoundPlan, with_gradients: bool, recompute: bool) -> Training:
    plan, schedule = bound.plan, bound.schedule
    needs: set[int] = set()
    learned: dict[Key, Step] = {}
    used = contributing(plan, plan.outputs if with_gradients else ())
    for step in plan.steps:
        for output in used.intersection(step.outputs):
            own = [key for key in step.arguments(output) if key in schedule.learned]
            learned |= dict.fromkeys(own, step)
            if own or not needs.isdisjoint(step.reads):
                needs.add(output)

    length = _STEPS_PER_LINK if schedule.device.type == "cpu" else _STEPS_PER_GPU_LINK
    chains, links, keeps = _chains(plan, needs), [], set[Key]()
    for steps, chain in reversed([*_cut(plan, chains, length)]):
        differentiable, step_saves = [step for step in steps if step in chains], {}
        for step in differentiable:
            keys, operands = step.saves(bound, recompute)
            step_saves[step] = [*keys, *_operand_keys(plan, operands, recompute)]
        # To be run again in plain PyTorch, a link also needs its inputs, and its sources that are constant.
        constants = [x for step in differentiable for x in step.reads if x not in needs]
        saves = [key for keys in step_saves.values() for key in keys]
        saves += [step.result for step in differentiable if step in plan.inputs]
        saves += _operand_keys(plan, constants, recompute)
        links.append(
            Link(
                steps,
                differentiable,
                chain,
                arguments=[key for key, step in learned.items() if step in steps],
                outputs=[step for step in steps if step in plan.outputs],
                saves=list(dict.fromkeys(saves)),
                step_saves={step: keys for step, keys in step_saves.items() if keys},
                gradients=frozenset(("gradient", own) for step in differentiable for own in step.outputs),
                keeps=frozenset(keeps),
                forward=Replayer(schedule.device),
                backward=Replayer(schedule.device),
            )
        )
        reads = [tensor_id for step in steps for tensor_id in step.reads]
        keeps.update(saves, _operand_keys(plan, reads, False), (("activated", own) for own in reads))
    private = [step for step in plan.inputs if needs and not is_saved_by_stock(bound, step, needs)]
    return Training(links[::-1], needs, learned, private, sum(step in chains for step in plan.outputs))
